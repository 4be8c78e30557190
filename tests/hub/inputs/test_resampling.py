"""Tests of the conversion of a file's rows, at any sample rate, into maps and counts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from floorflow_common.errors import InputError
from floorflow_hub.analytics.occupancy import compute_occupancy
from floorflow_hub.core.arrays import argsort_by_key, factorize_keys
from floorflow_hub.core.observations import find_nearest_frames
from floorflow_hub.core.settings import CountingLine, Region, SiteSettings
from floorflow_hub.inputs.files import dataset
from floorflow_hub.inputs.files.dataset import FileDataset
from floorflow_hub.inputs.files.options import ParseOptions
from floorflow_hub.pipeline.batch import ingest_files
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.stored_settings import save_settings

SETTINGS = SiteSettings(period=60, area=(Region("hall", ((-5, -5), (25, -5), (25, 25), (-5, 25))),))


def build_dataset(directory, *texts, settings=SETTINGS, **options):
    """Write each of `texts` to a CSV file in `directory`, and open them as one dataset."""
    for i, text in enumerate(texts):
        (directory / f"{i}.csv").write_text(text)
    return FileDataset(
        [directory / f"{n}.csv" for n in range(len(texts))], ParseOptions(**options), settings
    )


def compute_periods(directory, *texts, settings=SETTINGS, **options):
    """Return the occupancy periods of the CSV `texts`."""
    batches = build_dataset(directory, *texts, settings=settings, **options).iter_period_batches()
    return [
        period
        for batch in batches
        for period in compute_occupancy(batch.sources, settings, batch.period_starts)
    ]


def sum_person_seconds(periods):
    """Return the total observed person-seconds of 60-second `periods`."""
    return sum(period.mean_people_count * period.coverage * 60 for period in periods)


def generate_walk_csv(rate, has_ids, has_random_phases=False):
    """Return a CSV of 16 walks of 19.5 s at random times, with an empty floor between some."""
    rng = np.random.default_rng(0)
    rows = ["time,id,x,y" if has_ids else "time,x,y"]
    for person, start in enumerate(np.r_[0, rng.uniform(0, 280, 14), 280]):
        origin = rng.uniform(5, 15, 2)
        velocity = rng.uniform(-0.5, 0.5, 2)
        ticks = np.arange(np.ceil(start * rate), (start + 19.5) * rate)
        for time in ticks / rate + (rng.uniform(0, 0.9) if has_random_phases else 0):
            x, y = origin + velocity * (time - start)
            rows.append(f"{time:.4f},{f'{person},' if has_ids else ''}{x:.3f},{y:.3f}")
    return "\n".join(rows)


@pytest.mark.parametrize("has_ids", [True, False])
@pytest.mark.parametrize("rate", [2, 15, 25])
def test_maps_are_independent_of_sample_rate(tmp_path, has_ids, rate):
    slow, fast = (
        compute_periods(tmp_path, generate_walk_csv(rate_hz, has_ids)) for rate_hz in (1, rate)
    )
    assert len(slow) == len(fast) == 5
    for a, b in zip(slow, fast, strict=True):
        assert (a.start_time, a.mean_people_count, a.coverage) == pytest.approx(
            (b.start_time, b.mean_people_count, b.coverage)
        )
        assert (a.occupied_seconds == b.occupied_seconds).all()


@pytest.mark.parametrize(
    "text",
    [
        generate_walk_csv(0.4, True),
        generate_walk_csv(0.4, False),
        generate_walk_csv(1, True, has_random_phases=True),
    ],
    ids=str.__len__,
)
def test_person_seconds_are_accurate_for_slow_or_unsynchronized_samples(tmp_path, text):
    assert sum_person_seconds(compute_periods(tmp_path, text)) == pytest.approx(16 * 19.5, rel=0.04)


@pytest.mark.parametrize("has_ids", [True, False])
@pytest.mark.parametrize("interval_seconds", [2, 5, 10, 30, 60, 300])
def test_people_count_is_exact_for_stationary_people_at_any_rate(
    tmp_path, has_ids, interval_seconds
):
    rows = [
        f"{t},{3 * n + 1.2},1.3{f',{n}' * has_ids}"
        for t in range(0, 3601, interval_seconds)
        for n in range(3)
    ]
    periods = compute_periods(tmp_path, "\n".join([f"time,x,y{',id' * has_ids}", *rows]))
    assert [round(period.mean_people_count, 6) for period in periods[:60]] == [3] * 60


def test_people_count_includes_slow_track_among_fast_ones(tmp_path):
    intervals_by_id = {1: 0.5, 2: 0.5, 3: 8}
    rows = [
        f"{t},{n},{3 * n},1.3"
        for n, interval_seconds in intervals_by_id.items()
        for t in np.arange(0, 601, interval_seconds)
    ]
    periods = compute_periods(tmp_path, "\n".join(["time,id,x,y", *rows]))
    assert [round(period.mean_people_count, 6) for period in periods[:10]] == [3] * 10


@pytest.mark.parametrize("interval_seconds", [0.1, 1, 5, 30])
def test_crossings_are_counted_at_any_rate_with_ids(tmp_path, interval_seconds):
    settings = SiteSettings(period=60, line=(CountingLine("door", ((0, -50), (0, 50))),))
    rows = [
        f"{t:.1f},{n},{(t - 17 * n - 75.05) / 10:.3f},{n % 7}"
        for n in range(40)
        for t in np.arange(np.ceil(17 * n / interval_seconds), (17 * n + 150) / interval_seconds)
        * interval_seconds
    ]
    with open_hub_database(tmp_path, is_writable=True) as database:
        save_settings(database, settings, is_live=False)
        ingest_files(
            database,
            settings,
            build_dataset(tmp_path, "\n".join(["t,id,x,y", *rows]), settings=settings),
        )
        counts = database.execute("SELECT sum(inward), sum(outward) FROM lines").fetchone()
    assert counts == (0, 40)


def test_gap_is_empty_floor_below_max_gap_and_unobserved_above(tmp_path):
    times = [*range(60), *range(120, 180), *range(600, 630)]
    text = "time,x,y\n" + "".join(f"{time},1,1\n" for time in times)
    periods = {
        p.start_time: (round(p.mean_people_count, 6), p.coverage)
        for p in compute_periods(tmp_path, text, max_gap=100)
    }
    assert periods == {0: (1, 1), 60: (0, 1), 120: (1, 1), 600: (1, 0.5)}


def test_area_without_positions_has_no_data(tmp_path):
    settings = SiteSettings(
        period=60, area=(*SETTINGS.area, Region("yard", ((30, 0), (40, 0), (40, 9))))
    )
    assert {
        period.area_name
        for period in compute_periods(tmp_path, generate_walk_csv(1, True), settings=settings)
    } == {"hall"}
    assert (
        build_dataset(tmp_path, generate_walk_csv(1, True), settings=settings)
        .format_summary()[-1]
        .startswith("yard: no data")
    )


def test_duplicated_or_split_file_is_counted_once(tmp_path):
    header, *rows = generate_walk_csv(15, True).split("\n")
    rows.sort(key=lambda row: float(row.split(",")[0]))
    complete, *halves = ("\n".join([header, *part]) for part in (rows, rows[:2000], rows[2000:]))
    expected = pytest.approx(
        [period.mean_people_count for period in compute_periods(tmp_path, complete)]
    )
    assert [
        period.mean_people_count for period in compute_periods(tmp_path, complete, complete)
    ] == expected
    assert [period.mean_people_count for period in compute_periods(tmp_path, *halves)] == expected


@pytest.mark.parametrize("has_ids", [True, False])
def test_maps_are_independent_of_batch_size(tmp_path, monkeypatch, has_ids):
    complete = [
        period.occupied_seconds
        for period in compute_periods(tmp_path, generate_walk_csv(15, has_ids))
    ]
    monkeypatch.setattr(dataset, "BATCH_ROW_COUNT", 300)
    assert (
        len(list(build_dataset(tmp_path, generate_walk_csv(15, has_ids)).iter_period_batches())) > 3
    )
    assert np.array_equal(
        [
            period.occupied_seconds
            for period in compute_periods(tmp_path, generate_walk_csv(15, has_ids))
        ],
        complete,
    )


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("100,99,9000,3", "x = 9000 m"),
        ("100,99,3,-1e30", "y = -1e+30 m"),
        ("4000000000,99,3,3", "its time"),
        ("-1e18,99,3,3", "its time"),
    ],
)
def test_outlier_row_is_dropped_and_reported(tmp_path, row, reason):
    settings = SiteSettings(period=60)
    clean = generate_walk_csv(2, True)
    header, rest = clean.split("\n", 1)
    with_outlier = f"{header}\n{row}\n{rest}"
    assert (
        f"0.csv, line 2: left out, as {reason}"
        in build_dataset(tmp_path, with_outlier, settings=settings).format_summary()[1]
    )
    for a, b in zip(
        *(compute_periods(tmp_path, text, settings=settings) for text in (clean, with_outlier)),
        strict=True,
    ):
        assert (a.start_time, a.mean_people_count, a.grid) == (
            b.start_time,
            b.mean_people_count,
            b.grid,
        )


@pytest.mark.parametrize("row_format", ["{time},{id},-9999,{y}", "-3e9,{id},{x},{y}"])
def test_missing_value_sentinel_is_dropped(tmp_path, row_format):
    header, *rows = generate_walk_csv(15, True).split("\n")
    sentinel_rows = [
        row_format.format(**dict(zip(header.split(","), row.split(","), strict=True)))
        for row in rows[::40]
    ]
    file_dataset = build_dataset(
        tmp_path, "\n".join([header, *rows, *sentinel_rows]), settings=SiteSettings()
    )
    assert len(file_dataset) == len(rows)
    assert f"and {len(sentinel_rows) - 1} more like it" in file_dataset.format_summary()[1]


def test_duplicate_rows_are_counted_once_without_ids(tmp_path):
    duplicated = generate_walk_csv(2, False) + generate_walk_csv(2, False).removeprefix("time,x,y")
    assert sum_person_seconds(compute_periods(tmp_path, duplicated)) == sum_person_seconds(
        compute_periods(tmp_path, generate_walk_csv(2, False))
    )


def test_unsynchronized_rows_require_fps_without_ids(tmp_path):
    rows = [f"{t / 2 + n / 11:.3f},{3 * n + 0.21},1.3" for t in range(1200) for n in range(5)]
    text = "\n".join(["time,x,y", *rows])
    with pytest.raises(InputError, match="--fps"):
        compute_periods(tmp_path, text)
    periods = compute_periods(tmp_path, text, fps=2)
    assert [round(period.mean_people_count) for period in periods[1:9]] == [5] * 8


def test_centimeters_are_detected_for_stationary_people(tmp_path):
    rows = [f"{t},{60 * n + 0.5},{25 * n}" for t in range(100) for n in range(5)]
    with pytest.raises(InputError, match=r"cannot be metres.*--unit cm"):
        compute_periods(tmp_path, "\n".join(["time,x,y", *rows]))


@pytest.mark.parametrize("row_format", ["{},9,9000.5,9000", "4000000{:03},9,1,1"])
def test_dataset_rejects_excessive_extent_with_many_outliers(tmp_path, row_format):
    text = "\n".join(
        [generate_walk_csv(2, True), *map(row_format.replace(",9,", ",99,").format, range(200))]
    )
    with pytest.raises(InputError, match=r"remove outliers such as .* in .*0\.csv, line"):
        build_dataset(tmp_path, text, settings=SiteSettings(period=60))


@given(st.lists(st.integers(-5, 5) | st.integers(-(2**63), 2**63 - 1)), st.integers(0, 3))
def test_key_grouping_matches_stable_sort(small_sample, seed):
    large_sample = np.random.default_rng(seed).integers(-3000, 3000, 2000 * seed) << 40
    keys = np.r_[np.array(small_sample, np.int64), large_sample]
    assert np.array_equal(argsort_by_key(keys), np.argsort(keys, kind="stable"))
    codes, first_rows = factorize_keys(keys)
    assert keys[first_rows].tolist() == list(dict.fromkeys(keys.tolist()))
    assert np.array_equal(keys[first_rows][codes], keys)


@given(st.lists(st.integers(1, 400), min_size=1, max_size=30))
def test_each_second_uses_nearest_frame(intervals_centiseconds):
    times = np.cumsum(intervals_centiseconds) / 100 + 0.001
    seconds, frames = find_nearest_frames(times, np.ones(len(times) - 1, bool), 0.0)
    assert seconds.tolist() == list(range(int(times[0]) + 1, int(times[-1]) + 1))
    assert frames.tolist() == [abs(times - second).argmin() for second in seconds]
