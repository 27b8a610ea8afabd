"""The manual's gallery. `test_docs` runs each derivation as it stands, on 200 data sets."""

import gallery
import pytest

CASES = [(title, i) for title in gallery.SOURCES for i in range(3)]


@pytest.mark.parametrize("title", gallery.SOURCES)
def test_a_right_derivation_passes_under_a_vague_prior(title):
    report = gallery.run(gallery.source(title, vague=True, datasets=40))["report"]
    assert report.passed, report


@pytest.mark.parametrize(("title", "number"), CASES)
def test_a_slip_is_caught_named_and_corrected(title, number):
    slip = gallery.SLIPS[title][number]
    report = gallery.run(gallery.source(title, slip=slip))["report"]
    assert report.status == "failed"
    assert {site: list(each) for site, each in report.corrected.items()} == slip.spoils
    assert gallery.correction_error(title, report) < 1e-4
