"""Declarations of the `floorflow-hub` commands. Their docstrings are the --help text.

Each command imports its implementation lazily, to keep --help fast.
"""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Context, Option

from floorflow_common.cli import create_cli_app, install_stop_handlers, run_cli_app

from .file_command import FileCommand

app = create_cli_app(
    "The floorflow hub: centroids in; counts, waits and patterns out.\n\n"
    "Example: floorflow-hub analyze positions.csv --out results"
)
SettingsPathOption = Annotated[Path, Option("--site", help="The site's settings.")]
DataDirectoryArgument = Annotated[
    Path, Argument(metavar="data", help="A hub's data directory, or the --out of analyze.")
]
AreaOption = Annotated[str | None, Option("--area", help="Needed if the site has several areas.")]
InputPathsArgument = Annotated[
    list[Path],
    Argument(metavar="files", help="Positions, as text, Parquet, HDF5, JuPedSim or TrajNet++."),
]
OutputDirectoryOption = Annotated[
    Path, Option("--out", help="The directory for the report, the CSV files and the database.")
]
OptionalSettingsPathOption = Annotated[
    Path | None, Option("--site", help="A site.toml with areas, lines, zones and queues.")
]


@app.command("analyze", cls=FileCommand)
def analyze_positions(
    context: Context,
    input_paths: InputPathsArgument,
    output_directory: OutputDirectoryOption,
    period_seconds: Annotated[
        int | None, Option("--period", help="Seconds in one map.  [default: 300]")
    ] = None,
    cell_meters: Annotated[
        float | None, Option("--cell", help="A cell's side in metres.  [default: 0.5]")
    ] = None,
    settings_path: OptionalSettingsPathOption = None,
    line_options: Annotated[
        list[str] | None,
        Option(
            "--line",
            metavar="NAME=X1,Y1,X2,Y2",
            help="Count crossings, in metres; in is to the left.",
        ),
    ] = None,
    method: Annotated[
        Literal["default", "paper"] | None,
        Option("--method", help="See docs/developer/methods.md."),
    ] = None,
    p: Annotated[
        float | None, Option("--p", help="Paper: the fraction of periods first set aside.")
    ] = None,
    gamma: Annotated[
        int | None, Option("--gamma", help="Paper: the number of clusters before merging.")
    ] = None,
    nsi: Annotated[float | None, Option("--nsi", help="Paper: the threshold for merging.")] = None,
) -> None:
    """Find counts, waits, configurations and rare events in files of positions.

    The plain form is a CSV with the header time,x,y and maybe id. See the manual for others.

    Example: floorflow-hub analyze positions.csv --out results --timezone Asia/Tokyo
    """
    from .analyze import run_analyze_command

    run_analyze_command(
        input_paths,
        output_directory,
        settings_path,
        file_options=context.obj,
        grid_options={"period": period_seconds, "cell": cell_meters},
        line_options=line_options or [],
        analysis_options={"method": method, "p": p, "gamma": gamma, "nsi": nsi},
    )


@app.command("behaviour", cls=FileCommand)
def learn_behaviour(
    context: Context,
    input_paths: InputPathsArgument,
    output_directory: OutputDirectoryOption,
    test_path: Annotated[
        Path | None, Option("--test", help="Tracks to score the model on.")
    ] = None,
    valence: Annotated[
        bool, Option("--valence", help="Label movement as positive, normal or negative.")
    ] = False,
    settings_path: OptionalSettingsPathOption = None,
) -> None:
    """Learn zones, routes and crowd states from files of positions, on top of what analyze finds.

    Example: floorflow-hub behaviour monday.csv --test tuesday.csv --out results
    """
    from .analyze import run_behaviour_command

    run_behaviour_command(
        input_paths,
        output_directory,
        settings_path,
        file_options=context.obj,
        test_path=test_path,
        valence=valence,
    )


@app.command("import", cls=FileCommand)
def import_history(
    context: Context,
    input_paths: InputPathsArgument,
    settings_path: SettingsPathOption = Path("site.toml"),
) -> None:
    """Add files of positions to a site's history, whether or not its hub is running.

    What the site has already is kept, so importing twice changes nothing.

    Example: floorflow-hub import march.csv april.csv --site site.toml
    """
    from .import_history import import_files

    print(*import_files(input_paths, settings_path, context.obj), sep="\n")


@app.command("init")
def initialize_hub(
    settings_path: SettingsPathOption = Path("site.toml"),
    name: Annotated[str | None, Option("--name", help="The site's name.")] = None,
    timezone: Annotated[str | None, Option("--timezone", help="Such as Europe/Lisbon.")] = None,
    web_host: Annotated[
        str | None,
        Option("--web-host", help="0.0.0.0 opens the dashboard to other machines, over TLS."),
    ] = None,
) -> None:
    """Create site.toml, the hub's key and the first login, if there are none.

    Example: floorflow-hub init --name "Terminal 1" --timezone Europe/Lisbon
    """
    from .init_site import initialize_site

    print(*initialize_site(settings_path, name, timezone, web_host), sep="\n")


@app.command("doctor")
def check_hub(settings_path: SettingsPathOption = Path("site.toml")) -> None:
    """Check this hub and its cameras. If a check fails, say how to fix it and exit with status 1.

    Example: floorflow-hub doctor --site site.toml
    """
    from floorflow_common.diagnostics import print_results_and_exit

    from .doctor import run_diagnostics

    print_results_and_exit(run_diagnostics(settings_path))


@app.command("serve")
def serve_hub(settings_path: SettingsPathOption = Path("site.toml")) -> None:
    """Receive frames from the nodes, store each period, and serve the dashboard and the feeds.

    Example: floorflow-hub serve --site site.toml
    """
    from floorflow_hub.supervisor import supervise_hub

    supervise_hub(settings_path, install_stop_handlers())


@app.command("calibrate")
def calibrate_cameras(
    data_directory: DataDirectoryArgument,
    seconds: Annotated[int, Option("--seconds", min=0, max=1800, help="How long to record.")] = 300,
    rollback: Annotated[
        bool, Option("--rollback", help="Restore the previous calibration.")
    ] = False,
) -> None:
    """Place a running hub's cameras on the plan, from people who walk where their views overlap.

    Example: floorflow-hub calibrate hub-data --seconds 300
    """
    from .calibrate import run_calibration
    from .hub_requests import submit_edit

    if rollback:
        submit_edit(data_directory, "rollback")
    else:
        run_calibration(data_directory, seconds)


@app.command("link")
def create_login_link(
    data_directory: DataDirectoryArgument,
    minutes: Annotated[
        int, Option("--minutes", min=1, max=1440, help="How long the link is valid.")
    ] = 15,
) -> None:
    """Print a link that logs in to a running hub's dashboard as an admin.

    Example: floorflow-hub link hub-data
    """
    from .login_link import print_login_link

    print_login_link(data_directory, 60 * minutes)


@app.command("invite")
def invite_node(
    data_directory: DataDirectoryArgument,
    node_name: Annotated[str, Argument(metavar="node", help="The node's name.")],
    is_replacement: Annotated[
        bool, Option("--replace", help="Replace the enrolled node of that name.")
    ] = False,
    minutes: Annotated[
        int, Option("--minutes", min=1, max=10080, help="How long the code is valid.")
    ] = 15,
) -> None:
    """Print a code with which one node can enrol on a running hub.

    Example: floorflow-hub invite hub-data gate-a
    """
    from floorflow_hub.web import client

    body = {"node": node_name, "replaces": is_replacement, "minutes": minutes}
    print(client.call_api(data_directory, "POST", "/setup/invitation", body)["code"])


@app.command("export")
def export_metrics(
    data_directory: DataDirectoryArgument,
    output_path: Annotated[Path, Option("--out", help="A .csv or .parquet file.")],
    table_name: Annotated[
        Literal["counts", "zones", "queues", "areas", "periods", "crowd"] | None,
        Option("--table", help="[default: the one that --out is named for, or periods]"),
    ] = None,
    start: Annotated[str | None, Option("--start", help="Local unless it has an offset.")] = None,
    end: Annotated[
        str | None, Option("--end", help="By default, all that is stored is written.")
    ] = None,
    resolution: Annotated[
        Literal["period", "hour", "day", "week", "month", "total"], Option("--resolution")
    ] = "period",
    entity_name: Annotated[
        str | None, Option("--name", help="Only this line, zone, queue or area.")
    ] = None,
    revised_since: Annotated[
        str | None, Option("--revised-since", help="Only rows revised at or after this time.")
    ] = None,
) -> None:
    """Write stored figures to a file, whether or not the hub is running.

    Example: floorflow-hub export hub-data --out counts.csv --start 2027-01-01 --resolution hour
    """
    from .export import export_table

    row_count = export_table(
        data_directory, output_path, table_name, start, end, resolution, entity_name, revised_since
    )
    print(f"{row_count:,} rows: {output_path}")


@app.command("name")
def rename_pattern(
    data_directory: DataDirectoryArgument,
    pattern_number: Annotated[
        int, Argument(metavar="number", help="The configuration's number in the report.")
    ],
    pattern_name: Annotated[str, Argument(metavar="text", help="Its name; empty to remove it.")],
    area_name: AreaOption = None,
) -> None:
    """Name a configuration. It keeps the name through later analyses.

    Example: floorflow-hub name hub-data 2 "Three lanes"
    """
    from .hub_requests import submit_edit

    submit_edit(data_directory, "rename", number=pattern_number, name=pattern_name, area=area_name)


@app.command("expect")
def mark_event_expected(
    data_directory: DataDirectoryArgument,
    event_time: Annotated[
        str,
        Argument(metavar="time", help="A time within the event; local unless it has an offset."),
    ],
    area_name: AreaOption = None,
    undo: Annotated[bool, Option("--undo", help="Remove the mark.")] = False,
) -> None:
    """Mark a rare event as expected, so that it and similar events raise no alert.

    Example: floorflow-hub expect hub-data "2026-03-01 14:05"
    """
    from .hub_requests import submit_edit

    submit_edit(data_directory, "expect", time=event_time, undo=undo, area=area_name)


@app.command("relabel")
def relabel_route(
    data_directory: DataDirectoryArgument,
    origin: Annotated[str, Argument(metavar="origin", help="An entrance's letter in the report.")],
    destination: Annotated[
        str, Argument(metavar="destination", help="An entrance's letter in the report.")
    ],
    valence: Annotated[
        Literal["positive", "normal", "negative", "rule"],
        Argument(metavar="valence", help="For all who take that route; `rule` removes the label."),
    ],
    area_name: AreaOption = None,
) -> None:
    """Give a route a valence of its own, in place of the rule's.

    Example: floorflow-hub relabel hub-data A C normal
    """
    from .hub_requests import submit_edit

    submit_edit(
        data_directory,
        "relabel",
        origin=origin,
        destination=destination,
        valence=valence,
        area=area_name,
    )


@app.command("relearn")
def relearn_behaviour(data_directory: DataDirectoryArgument, area_name: AreaOption = None) -> None:
    """Have a hub forget an area's zones and routes and learn them again. Labels are kept.

    Example: floorflow-hub relearn hub-data
    """
    from .hub_requests import submit_edit

    submit_edit(data_directory, "relearn", area=area_name)


@app.command("backup")
def back_up_site(
    data_directory: DataDirectoryArgument,
    output_path: Annotated[
        Path | None, Option("--out", help="A new file.  [default: in DATA/backups]")
    ] = None,
    passphrase_path: Annotated[
        Path | None,
        Option("--passphrase-file", help="Encrypt the settings, keys and users with its text."),
    ] = None,
) -> None:
    """Write the whole site to one verified file, whether or not the hub is running.

    It has the history, plan, settings, keys, users and audit log; no positions or passwords.

    Example: floorflow-hub backup hub-data --out /mnt/usb/floorflow.db
    """
    from .backup_commands import run_backup_command

    run_backup_command(data_directory, output_path, passphrase_path)


@app.command("restore")
def restore_site(
    data_directory: DataDirectoryArgument,
    backup_path: Annotated[
        Path | None, Argument(metavar="file", help="A backup.  [default: the newest valid one]")
    ] = None,
    settings_path: Annotated[
        Path | None, Option("--site", help="Where the settings go.  [default: beside DATA]")
    ] = None,
    passphrase_path: Annotated[
        Path | None, Option("--passphrase-file", help="For an encrypted backup.")
    ] = None,
    replace_settings: Annotated[
        bool,
        Option(
            "--replace-settings", help="Also on the hub that made it, restore settings and keys."
        ),
    ] = False,
    without_secrets: Annotated[
        bool, Option("--without-secrets", help="Omit keys, nodes, feeds, users and the audit log.")
    ] = False,
) -> None:
    """Restore a stopped hub, or a whole site on a new disk. What it replaces is set aside.

    Example: floorflow-hub restore hub-data /mnt/usb/floorflow.db
    """
    from .backup_commands import run_restore_command

    run_restore_command(
        data_directory,
        backup_path,
        settings_path,
        passphrase_path,
        replace_settings=replace_settings,
        without_secrets=without_secrets,
    )


@app.command("privacy")
def print_privacy_statement(settings_path: SettingsPathOption = Path("site.toml")) -> None:
    """Print what this hub receives and stores, for how long, and the oldest item of each type.

    Example: floorflow-hub privacy --site site.toml
    """

    from .privacy import build_privacy_statement

    print(*build_privacy_statement(settings_path), sep="\n")


def main() -> None:
    """Run the `floorflow-hub` command line."""
    run_cli_app(app, "floorflow-hub")
