"""The paths of the stored runs, datasets and results of each format."""

from pathlib import Path

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "format1"
FORMAT_2_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "format2"
FORMAT_3_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "format3"
FORMAT_1_TABLES = [FORMAT_1_DIRECTORY / f"{name}.parquet" for name in ("follows", "actions", "users")]
