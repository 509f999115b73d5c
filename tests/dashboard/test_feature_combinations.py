"""Pages and tables of jobs with other tasks, streams and groups of checkpoints."""

from sqlalchemy import update

from jsnorm.storage import tables
from tests.dashboard.helpers import fetch_page, get_text
from tests.support.scored_jobs import create_scored_job


def test_leaderboard_offers_the_metrics_of_its_task(api):
    spec = {"dataset": "toy-scenes", "model": "unet", "evaluate": {"images": [0, 8]}}
    create_scored_job(api.app.state.database, runs=0, **spec)
    assert api.get("/api/v1/leaderboard").json()["task"] == "semantic_segmentation"
    options = fetch_page(api, "/leaderboard").select("select[name=metric] option")
    assert [option["value"] for option in options if option.has_attr("selected")] == ["miou"]
    assert all(api.get(f"/api/v1/leaderboard?metric={o['value']}").is_success for o in options)


def test_leaderboard_omits_seeds_derived_from_weights(api):
    database, seed = api.app.state.database, 1_234_567_890
    create_scored_job(database, norms=["batch"], seeds=[0, seed])
    assert "567" in get_text(fetch_page(api, "/leaderboard").select_one("#groups dl"))
    with database.write() as connection:
        plan = connection.execute(tables.methods.select()).one().plan
        group = {"group": {seed: {"name": "erm0"}}}
        connection.execute(update(tables.methods).values(plan=plan | group))
    assert "567" not in get_text(fetch_page(api, "/leaderboard").select_one("#groups dl"))


def test_paper_caption_states_the_stream(api):
    stream = {"order": "shuffled", "reset": "never"}
    evaluate = {"adapt": ["none", "tent"], "adapt_batch_size": 8, "stream": stream}
    create_scored_job(api.app.state.database, norms=["batch"], seeds=2, evaluate=evaluate)
    path = "/api/v1/compare?job=1&layout=paper&format=markdown"
    assert "adaptation with order shuffled, batch size 8, reset never." in api.get(path).text


def test_warnings_that_differ_in_measured_values_appear_once(api):
    warnings = [f"The ratio is 0.{index}." for index in range(8)] + ["Another warning."]
    create_scored_job(api.app.state.database, seeds=1, record={"warnings": warnings})
    notes = api.get("/api/v1/compare?job=1").json()["notes"]
    assert [note for note in notes if note.startswith("instance: ")] == [
        "instance: The ratio is 0.0. (7 more runs like this.)",
        "instance: Another warning.",
    ]
