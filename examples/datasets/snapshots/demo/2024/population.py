"""Generates a synthetic snapshot of population, instead of downloading one."""

from carrot.datasets import Snapshot

INITIAL_THOUSANDS_BY_COUNTRY = {"Namibia": 2100, "Vietnam": 87_000, "United States": 309_000, "Norway": 4900}

lines = ["country,year,population"]
for country, initial_thousands in INITIAL_THOUSANDS_BY_COUNTRY.items():
    for year_offset in range(14):
        lines.append(f"{country},{2010 + year_offset},{initial_thousands * (1000 + 9 * year_offset)}")

snapshot = Snapshot("demo/2024/population.csv")
snapshot.path.write_text("\n".join(lines) + "\n")
snapshot.dvc_add()
