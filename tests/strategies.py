"""Random samples for property tests."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from datastream import AdapterRef, Channel, Sample

VOCABULARY = 50
FLOAT_CHANNELS = (
    "loss_weights",
    "advantages",
    "rollout_log_probs",
    "old_log_probs",
    "ref_log_probs",
    "teacher_log_probs",
)
USER_CHANNELS = (
    Channel("entropy", "float16", fill=-1, default=0.5),
    Channel("is_tool_output", "bool", span="tokens"),
    Channel("routed_experts", "int32", shape=(2, 4), fill=-1, span="tokens", describes="input"),
    Channel("top_ids", "int64", shape=(3,), describes="input"),
)

finite = st.floats(allow_nan=False, allow_infinity=False)
counts = st.integers(0, 2**63 - 1)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | finite | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)


def _any_values(dtype, shape):
    finite_only = {"allow_nan": False, "allow_infinity": False} if np.dtype(dtype).kind == "f" else None
    return arrays(dtype, shape, elements=finite_only)


@st.composite
def any_sample(draw):
    """A sample whose fields take any value that the format allows."""
    length = draw(st.integers(1, 6))
    response = draw(st.integers(0, length))
    rollout = draw(st.none() | st.integers(0, 3))
    return Sample(
        draw(arrays(np.int32, length, elements=st.integers(0, 2**31 - 1))),
        response,
        loss_mask=draw(st.none() | arrays(np.int32, response, elements=st.integers(0, 1))),
        **{name: draw(st.none() | _any_values(np.float32, response)) for name in FLOAT_CHANNELS},
        reward=draw(st.none() | finite | st.dictionaries(st.text(max_size=3), finite, max_size=2)),
        rollout_id=None if rollout is None else f"r{rollout}",
        group_id=draw(st.none() | st.text(max_size=2)) if rollout is None else f"g{rollout // 2}",
        status=draw(st.sampled_from(["completed", "pending", "truncated", "aborted", "failed"])),
        weight_versions=draw(st.lists(counts, max_size=2)),
        adapter=draw(
            st.none()
            | st.builds(AdapterRef, st.text(max_size=3), *[st.none() | s for s in (counts, st.text(), counts)])
        ),
        metadata=draw(json_values),
        channels={
            c.name: draw(st.none() | _any_values(c.dtype, (length if c.span == "tokens" else response, *c.shape)))
            for c in USER_CHANNELS
        },
    )


def random_samples(seed, count, longest=12, rollouts=False):
    """Samples to train on. Some have no prompt, no response, no target, or leave a channel unset."""
    rng = np.random.default_rng(seed)

    def maybe(values):
        return values if rng.random() < 0.7 else None

    samples = []
    for _ in range(count):
        length = int(rng.integers(1, longest + 1))
        response = int(rng.choice([0, length, *rng.integers(0, length + 1, 6)]))
        rollout = maybe(int(rng.integers(0, count // 2 + 1))) if rollouts else None
        samples.append(
            Sample(
                rng.integers(0, VOCABULARY, length),
                response,
                loss_mask=maybe(rng.random(response) < 0.7),
                loss_weights=maybe(rng.choice([0, 0.25, 1, 3, -0.5], response)),
                advantages=maybe(rng.normal(size=response) * (rng.random() < 0.7)),
                status=str(rng.choice(["completed"] * 8 + ["truncated", "aborted", "failed"])),
                rollout_id=None if rollout is None else f"r{rollout}",
                group_id=None if rollout is None else f"g{rollout // 2}",
                channels={
                    c.name: maybe(
                        rng.integers(
                            0, 2 if c.dtype == bool else 9, (length if c.span == "tokens" else response, *c.shape)
                        ).astype(c.dtype)
                    )
                    for c in USER_CHANNELS
                },
            )
        )
    return samples


sample_lists = st.builds(random_samples, st.integers(0, 2**32), st.integers(1, 14), rollouts=st.booleans())


def bits(sample):
    """Everything in a sample, in a form that tells 0.0 from -0.0 and int32 from int64."""
    fields = {**vars(sample), **sample.channels, "channels": None, "lineage": None}
    return {
        name: (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else repr(value)
        for name, value in fields.items()
    }
