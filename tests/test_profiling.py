import pytest
from support.checks import assert_same_bits, small_batch, small_model

import cnn
from cnn.training import profiling


def test_a_training_step_is_itemised_and_the_model_left_alone():
    model, optimizer, (x, y) = small_model(), cnn.Adam(), small_batch()
    before = model.state_dict() | optimizer.state_dict(model)
    result = cnn.profile(model, x, y, optimizer=optimizer, seconds=0)
    flops = {row.operation.partition(" (")[0]: row.flops for row in result.rows}
    assert flops["0 Conv2d"] == flops["0 Conv2d dweight"] == 6 * (2 * 9 * 5 * 8 * 8)
    assert {"6 Linear dx", "CrossEntropyLoss", "Adam"} <= flops.keys()
    assert "0 Conv2d dx" not in flops
    assert_same_bits(model.state_dict() | optimizer.state_dict(model), before)


def test_without_targets_inference_is_profiled():
    model = small_model()
    result = cnn.profile(model, small_batch()[0], seconds=0)
    assert sum(row.flops for row in result.rows) == 6 * model.flops((1, 8, 8))
    assert result.seconds > 0


def test_the_table_shows_time_rate_and_share():
    rows = [profiling.Row("conv", 3e-6, 6e4), profiling.Row("pool", 1e-6, 0)]
    assert [line.split() for line in str(profiling.Profile(rows)).splitlines()[1:]] == [
        ["conv", "3.0", "20", "75.0%"],
        ["pool", "1.0", "25.0%"],
        ["total", "4.0", "15", "100.0%"],
    ]


def test_an_empty_batch_is_refused():
    with pytest.raises(ValueError, match="at least one sample"):
        cnn.profile(small_model(), small_batch(0)[0])
