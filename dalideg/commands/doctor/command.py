"""`dalideg doctor`: check the machine, or a data set."""

from collections.abc import Callable, Iterator
from functools import partial

from dalideg.base.devices import resolve_device
from dalideg.base.errors import InputError
from dalideg.commands.doctor.data import check_data
from dalideg.commands.doctor.flags import DoctorSettings
from dalideg.commands.doctor.pixels import CheckResult, check_pixels
from dalideg.commands.doctor.setup import detect_setup
from dalideg.commands.doctor.training import check_decoding, check_resizing, check_training
from dalideg.data.readers import open_data


def run(settings: DoctorSettings) -> None:
    """Check `settings.data` if it is set, or else the installation."""
    if settings.data is not None:
        print(f"Checking {settings.data}", flush=True)
        check_data(open_data(settings.data, settings.data_root), resolve_device(settings.device))
        return
    setup = detect_setup()
    print(*setup.format_lines(), "", sep="\n", flush=True)
    mismatches = [] if settings.device == "cpu" else setup.find_mismatches()
    print(*mismatches, sep="\n", end="\n" if mismatches else "", flush=True)
    device = resolve_device(settings.device)
    check_groups: dict[str, Callable[..., Iterator[CheckResult]]] = {
        "fused": partial(check_pixels, "fused"),
        "resize": check_resizing,
        "train": check_training,
    }
    if setup.dali:
        check_groups |= {"dali": partial(check_pixels, "dali"), "decode": check_decoding}
    failed = ["the setup"] if mismatches else []
    for name, run_checks in check_groups.items():
        try:
            for check in run_checks(device):
                status = "ok" if check.passed else "WRONG"
                print(
                    f"{check.component:6} {check.name:14} on {device}: {status:6} {check.detail}", flush=True
                )
                if not check.passed:
                    failed.append(f"{check.component} {check.name}")
        except Exception as error:  # a broken library may raise anything, and the other checks must continue
            print(f"{name:21} on {device}: FAILED {' '.join(str(error).split())[:300]}", flush=True)
            failed.append(name)
    if failed:
        raise InputError(f"checks failed on {device}: {', '.join(failed)}")
