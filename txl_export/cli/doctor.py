"""txl-export doctor"""

import click

from txl_export.cli.output import json_option, print_fields, print_json


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Show what works on this machine, and how to mend the rest."""
    from txl_export.workflows.doctor import diagnose

    diagnosis = diagnose()
    if as_json:
        print_json(diagnosis.to_dict())
        return
    gpu = diagnosis.gpu and "{name}, SM {sm}, driver for CUDA {driver_cuda}".format(**diagnosis.gpu)
    print_fields("Machine", diagnosis.system | {"GPU": gpu or "none"})
    print_fields("Packages", {name: version or "-" for name, version in diagnosis.packages.items()})
    print_fields(
        "What works",
        {
            c.name: ", ".join(filter(None, ["yes", c.detail]))
            if c.works
            else f"no: {c.problem}; {c.remedy}"
            for c in diagnosis.capabilities
        },
    )
