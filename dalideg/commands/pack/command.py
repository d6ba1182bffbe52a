"""`dalideg pack`: write to a hidden directory, and rename it when it is complete."""

import shutil
from pathlib import Path

from dalideg.base.errors import InputError
from dalideg.base.files import PARTIAL_PREFIX
from dalideg.base.outputs import check_new_file
from dalideg.base.plugins import load_plugins
from dalideg.commands.pack.flags import DEFAULT_SHORT_SIDE, PackSettings
from dalideg.data.decoder import BadFiles
from dalideg.data.pack_writer import write_pack
from dalideg.data.readers import list_data_directories, open_data, resolve_data_name
from dalideg.data.readers.packs import is_pack
from dalideg.runs.output_directory import LOCK_FILE, OutputDirectory


def run(settings: PackSettings) -> None:
    load_plugins(settings.plugin)
    out = Path(settings.out).expanduser().absolute()
    check_new_file(out, list_data_directories(settings.data, settings.data_root))
    bad_files = BadFiles(settings.on_bad)
    source_name = resolve_data_name(settings.data)
    if is_pack(Path(source_name)):
        raise InputError(f"{source_name} is a pack already; pack its source data instead")
    dataset = open_data(settings.data, settings.data_root)
    print(dataset.summary())
    staging = OutputDirectory(out.with_name(f"{PARTIAL_PREFIX}pack-{out.name[-200:]}"))
    with staging.lock():
        try:
            short_side = DEFAULT_SHORT_SIDE if settings.short_side is None else settings.short_side
            data_path = write_pack(
                dataset, source_name, staging.path, short_side, bad_files, settings.encoding
            )
            staging.path.rename(out)
        finally:
            shutil.rmtree(staging.path, ignore_errors=True)
    (out / LOCK_FILE).unlink(missing_ok=True)
    skipped = f", without {len(bad_files):,} bad files" if bad_files else ""
    print(f"Saved {out} ({(out / data_path.name).stat().st_size / 1e9:.2f} GB){skipped}")
