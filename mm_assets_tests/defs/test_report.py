from pathlib import Path

from mm_assets_tests.kit.orchestration import latest, run


def test_the_release_links_its_report(instance, built):
    assert run(instance, ["cache_release"]).success

    metadata = latest(instance, "cache_release").metadata
    page = Path(metadata["report_path"].value)
    assert page.is_relative_to(built.store / "scratch")
    assert metadata["report"].value.endswith(f"/{page.name}")
    assert "current" not in page.read_text().partition("<h1>")[2].partition("</h1>")[0]
    assert metadata["release"].value in page.read_text()
    assert "What is in figure 8?" in page.read_text()


def test_a_report_that_cannot_be_written_costs_a_warning_and_no_release(instance, built):
    (built.store / "scratch" / "reports").write_text("in the way")

    result = run(instance, ["cache_release"])

    assert result.success
    assert any("has no report" in entry.user_message for entry in instance.all_logs(result.run_id))
