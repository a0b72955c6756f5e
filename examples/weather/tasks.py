"""A custom task that generates a month of synthetic weather readings."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

import carrot

MEAN_HIGH_BY_COUNTRY = {"AU": 30, "BR": 31, "GB": 7, "NA": 32, "NO": -2}
DAY_COUNT = 31


@carrot.task("made_up_readings")
class SyntheticReadingsTask(carrot.Task):
    """Writes `rows` readings, one for each station and day, to the Parquet file `destination`."""

    rows: int
    destination: Path

    def reads(self, context: carrot.Context) -> list[Path]:
        """Declare no input files, so that the task is skipped until its parameters or its code change."""
        return []

    def writes(self) -> list[Path]:
        return [self.destination]

    def run(self) -> dict[str, int]:
        generator = np.random.default_rng(1)
        station_ids, day_offsets = np.divmod(np.arange(self.rows), DAY_COUNT)
        country_indices = station_ids % len(MEAN_HIGH_BY_COUNTRY)
        highs = np.take(list(MEAN_HIGH_BY_COUNTRY.values()), country_indices) + generator.uniform(-6, 6, self.rows)
        readings = {
            "station": station_ids,
            "country": np.take(list(MEAN_HIGH_BY_COUNTRY), country_indices),
            "day": np.datetime64("2024-01-01") + day_offsets.astype("timedelta64[D]"),
            "high": highs.round(1),
            "low": (highs - generator.uniform(3, 12, self.rows)).round(1),
            "rain": generator.exponential(2, self.rows).round(1),
        }
        self.destination.parent.mkdir(parents=True, exist_ok=True)
        pyarrow.parquet.write_table(pa.table(readings), self.destination)
        return {"row_count": self.rows}
