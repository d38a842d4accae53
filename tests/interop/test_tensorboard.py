"""The event files, through TensorBoard's own readers."""

import json
import shutil
from pathlib import Path

import pytest
from programs import column, train
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.util.tensor_util import make_ndarray

RUN = """model { llama { dim: 8 layers: 1 heads: 2 } } data { sequence_length: 64 }
    checkpoint { every_steps: 2 } validate_every_steps: 3"""


def check_events():
    lines = Path("out/metrics.jsonl").read_text().splitlines()
    tags = {key for line in lines for key in json.loads(line)} - {"step"}
    scalars = event_accumulator.EventAccumulator("out").Reload()
    tensors = plugin_event_accumulator.EventAccumulator("out").Reload()
    assert set(scalars.Tags()["scalars"]) == tags
    for tag in tags:
        wanted = pytest.approx(column("out", tag), rel=1e-6)
        assert [event.value for event in scalars.Scalars(tag)] == wanted
        assert [make_ndarray(event.tensor_proto).item() for event in tensors.Tensors(tag)] == wanted
    assert [event.step for event in scalars.Scalars("loss")] == column("out", "step")


def test_events_hold_the_metrics_with_no_step_doubled_by_a_resume():
    train("out", RUN, "steps: 5", ranks=2)
    check_events()
    for step in (4, 5):
        shutil.rmtree(f"out/checkpoints/ep0-ba{step}")
    train("out", RUN, "steps: 7 optimizer { learning_rate: 0.1 }")
    assert column("out", "step") == list(range(1, 8))
    check_events()
