"""The settings that `dalideg export data` records in export.json."""

import json

from command_line import main


def test_export_json_records_settings_and_crop_without_processor(npz, tmp_path):
    assert main("export", "data", "--data", npz, "--levels", 50, "--limit", 2, "--out", tmp_path / "out") == 0
    metadata = json.loads((tmp_path / "out" / "export.json").read_text())
    assert (metadata["limit"], metadata["split"], metadata["size"]) == (2, "test", [16, 16])
    assert "processor" not in metadata
