"""txl-export doctor"""

import click

import txl_export as txl
from txl_export.cli.output import json_option, print_fields, print_json


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Show what works on this machine, and how to mend the rest."""
    diagnosis = txl.diagnose()
    if as_json:
        print_json(diagnosis.to_dict())
        return
    gpu = diagnosis.gpu and "{name}, SM {sm}, driver for CUDA {driver_cuda}".format(**diagnosis.gpu)
    print_fields("Machine", diagnosis.system | {"GPU": gpu or "none"})
    print_fields("Packages", {name: version or "-" for name, version in diagnosis.packages.items()})
    print_fields("What works", {each.name: each.verdict for each in diagnosis.capabilities})
