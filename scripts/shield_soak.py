"""The shield's full differential soak: `python -m scripts.shield_soak [--seed N]`. It takes about ten minutes.

The exit status is 1 if the shield did worse than a direct connection. The logs of such a run are kept.
"""

import contextlib
import io
import itertools
import shutil
import sys
import tempfile
from pathlib import Path

import click

from tests.support.shield_soak import FULL, compare


@click.command(help=__doc__)
@click.option("--seed", default=1, show_default=True)
def main(seed):
    folder, failed = Path(tempfile.mkdtemp(prefix="shield-soak-")), False
    for number, (crashes, limited) in enumerate(itertools.product((False, True), (True, False))):
        click.echo(
            f"{'crashes' if crashes else 'no crash'}, {FULL.open_files if limited else 'no limit on'} open files"
        )
        with contextlib.redirect_stdout(io.StringIO()):  # the ends of vguard's logs, which stay in the folder
            direct, shielded, complaints = compare(folder / str(number), seed, FULL, limited=limited, crashes=crashes)
        for name, run in (("direct", direct), ("shield", shielded)):
            click.echo(
                f"  {name}: {len(run.failed)} of {len(run.first_tries)} failed at the first try, {run.starts} starts, "
                f"{run.seconds:.0f} s; errors {dict(run.problems)}" + (f"; {run.counts}" if run.counts else "")
            )
        for complaint in complaints:
            click.echo(f"  WORSE: {complaint}")
        failed = failed or bool(complaints)
    if failed:
        sys.exit(f"The logs are in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
