import pytest
from helpers import blobs, second_update

import medppl


def test_an_update_and_a_stream_get_their_exact_checks_without_sampling(rng):
    before, *_, posterior = second_update(rng)
    for checked in (posterior, [before, posterior]):
        report = medppl.validate(checked, mcmc=False)
        assert report.passed, report
        assert set(report.table["kind"]) == {"exact"}
        assert report.idata is None
        assert "NUTS" not in report.covered
    wrong = medppl.validate(posterior, precision=2 * posterior.precision, mcmc=False)
    assert wrong.status == "failed"
    with pytest.raises(ValueError, match="mcmc=True"):
        medppl.plots.densities(wrong)


def test_ep_has_no_exact_check(rng):
    with pytest.raises(ValueError, match="no exact check"):
        medppl.validate(medppl.BayesianSVC().fit(*blobs(rng, 20, 2)), mcmc=False)
