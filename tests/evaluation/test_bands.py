import json

import numpy as np
import pytest

from detpost.evaluation.bands import Hits, is_held_out, study_halves

NORMAL = np.array([-1.2816, 0, 1.2816])


def spread(scores, sizes):
    return 0.03 * np.exp(1 - 2 * scores)[:, None] * sizes**-0.3


def hits(count, seed):
    random = np.random.default_rng(seed)
    scores, sizes = random.uniform(0.25, 1, count), np.tile(np.exp(random.uniform(-4, 0, (count, 2))), 2)
    return Hits(scores, sizes, random.normal([0.02, 0, 0, -0.01], spread(scores, sizes)))


def test_the_fit_finds_the_true_quantiles():
    unseen = hits(4000, 1)
    study = study_halves(hits(4000, 0), unseen)
    sigma = spread(unseen.scores, unseen.sizes)[..., None]
    true = np.array([0.02, 0, 0, -0.01])[:, None] + sigma * NORMAL
    assert (abs(study.fit.errors(unseen.scores, unseen.sizes) - true) / sigma).mean() < 0.06
    assert study.quality.coverage == pytest.approx(0.8, abs=0.015)
    assert study.quality.loss < 0.97 * study.constant.loss
    assert study.fit == study_halves(hits(4000, 0), hits(50, 2)).fit


def test_figures_come_from_the_other_half():
    unseen = hits(500, 1)
    study = study_halves(hits(500, 0), unseen._replace(errors=unseen.errors + 5))
    assert study.quality.coverage == study.constant.coverage == 0


def test_quantiles_never_cross_and_stop_at_the_ends_of_the_ranges():
    fit = study_halves(hits(40, 0), hits(40, 1)).fit
    far = fit.errors(np.array([0, 9.0]), np.array([[0.0] * 4, [50.0] * 4]))
    assert (np.diff(far) > 0).all()
    np.testing.assert_allclose(far, fit.errors(np.array(fit.score_range), np.repeat(fit.size_range, 4).reshape(2, 4)))


def test_too_few_boxes_give_nulls_and_a_reason():
    study = study_halves(hits(29, 0), hits(500, 1))
    assert study.fit is None and "29 and 500" in study.lines()[0]
    assert [study.as_json()[key] for key in ("loss", "q_risk", "coverage")] == [None, [None] * 3, None]


def test_exact_boxes_of_one_score_and_size():
    exact = Hits(np.ones(40), np.full((40, 4), 0.5), np.zeros((40, 4)))
    study = study_halves(exact, exact)
    figures = json.loads(json.dumps(study.as_json(), allow_nan=False))
    assert (figures["coverage"], figures["q_risk"]) == (1, [None] * 3)
    assert "every edge is exact" in study.lines()[-1]


def test_any_names_split_in_halves():
    assert 450 < sum(is_held_out(f"caf\udce9/{number}.jpg") for number in range(1000)) < 550
