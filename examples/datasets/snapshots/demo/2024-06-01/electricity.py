"""Generates a synthetic snapshot of electricity generation, instead of downloading one."""

from carrot.datasets import Snapshot

GIGAWATT_HOURS_BY_COUNTRY = {"NA": 1500, "Viet Nam": 90_000, "U.S.A.": 4_000_000, "Norge": 120_000, "Other": 7}

lines = ["Country,Year,Source,Generation (GWh)"]
for index, (country, total_gwh) in enumerate(GIGAWATT_HOURS_BY_COUNTRY.items()):
    for year in range(2010, 2024):
        renewable_gwh = total_gwh * (15 + 12 * index + (year - 2010) * 2) // 100
        lines.append(f"{country},{year},Renewable,{renewable_gwh}")
        lines.append(f"{country},{year},Fossil,{total_gwh - renewable_gwh}")

snapshot = Snapshot("demo/2024-06-01/electricity.csv")
snapshot.path.write_text("\n".join(lines) + "\n")
snapshot.dvc_add()
