"""The steps, losses and samples of real JAX loops."""

import pytest
from support.hooked import run_hooked
from support.scenes import play, play_unhooked

pytest.importorskip("jax")

START = """
import copy, dataclasses, functools, gc, inspect, pickle, weakref
import jax, jax.numpy as jnp, numpy as np

STEPS = 5
compiles = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: compiles.append(1) if "backend_compile" in event else None
)

def weights():
    return jax.device_put(np.ones((3, 2), "float32"))

def batches(count=STEPS, size=4):
    random = np.random.default_rng(0)
    for _ in range(count):
        yield random.normal(size=(size, 3)).astype("float32"), random.integers(0, 2, size)

def objective(w, x, y):
    return ((x @ w - y[:, None]) ** 2).mean()

def update(w, x, y, rate=0.1):
    loss, gradient = jax.value_and_grad(objective)(w, x, y)
    return w - rate * gradient, loss

jitted = jax.jit(update)
descend = jax.jit(lambda w, gradient: w - 0.1 * gradient)

def train(step, loss_of=lambda loss: loss):
    w, losses = weights(), []
    for x, y in batches():
        w, *rest = step(w, x, y)
        losses.append(float(loss_of(*rest)))
    return losses
"""
# These run without hooks too.
UNHARMED = """
def scene_called():
    return train(jitted)

def scene_donated():
    @functools.partial(jax.jit, donate_argnums=0)
    def step(w, x, y):
        return update(w, x, y)
    return train(step)

def scene_recompiled():
    traces = []
    @jax.jit(static_argnames="rate")
    def step(w, x, y, rate):
        traces.append(rate)
        return update(w, x, y, rate)
    rates, before = iter([0.1, 0.1, 0.2, 0.3, 0.1]), len(compiles)
    losses = train(lambda w, x, y: step(w, x, y, next(rates)))
    return [losses, traces, len(compiles) - before]

def scene_jitted_anew():
    before = len(compiles)
    return [train(lambda *given: jax.jit(update)(*given)), len(compiles) - before]

def scene_behaves():
    def double(x):
        "Twice."
        return 2 * x
    class Model:
        @functools.partial(jax.jit, static_argnums=0)
        def apply(self, x):
            return x + 1
    f = jax.jit(double)
    f.note = 1
    try:
        jax.jit(lambda x: 1 / 0)(1.0)
    except ZeroDivisionError as error:
        raised = type(error).__name__
    facts = [
        f.__name__, f.__doc__, f.__module__, f.__wrapped__ is double, f.note, raised,
        str(inspect.signature(f)), isinstance(f, jax.stages.Wrapped), inspect.isfunction(f),
        inspect.isfunction(jax.grad(double)), f.__class__.__name__, sorted(vars(f)),
        weakref.ref(f)() is f, {f: 1}[f], str(f.eval_shape(1.0)), str(f.trace(1.0).jaxpr),
        type(f.lower(1.0)).__name__, float(f(1.0)), f._cache_size(), f.clear_cache(),
        f._cache_size(), float(Model().apply(1.0)), str(jax.make_jaxpr(jax.vmap(f))(np.ones(2))),
        float(copy.deepcopy(f)(1.0)), pickle.loads(pickle.dumps(jax.jit)) is jax.jit,
        type(jnp.tanh).__name__, str(inspect.signature(jax.grad)),
    ]
    return facts

def scene_frees_arrays():
    w, freed = weights(), []
    for x, y in batches():
        old = weakref.ref(w)
        w, _ = jitted(w, x, y)
        freed.append(old() is None)
    last = weakref.ref(w)
    del w
    return [*freed, last() is None]
"""
OTHERS = """
def scene_beside_evaluation():
    evaluate, augment = jax.jit(objective), jax.jit(lambda x: -x)
    def step(w, x, y):
        evaluate(w, x, y)
        return jitted(w, augment(x), y)
    return train(step)

def scene_static_switch():
    @functools.partial(jax.jit, static_argnums=3)
    def either(w, x, y, trains):
        return update(w, x, y) if trains else (w + 0, objective(w, x, y))
    def step(w, x, y):
        either(w, x, y, trains=False)
        return either(w, x, y, True)
    return train(step)

def scene_separate_update():
    differentiate = jax.jit(jax.value_and_grad(objective))
    def step(w, x, y):
        loss, gradient = differentiate(w, x, y)
        return descend(w, gradient), loss
    return train(step)

def scene_eager():
    def step(w, x, y):
        loss, gradient = jax.value_and_grad(jax.jit(objective))(w, x, y)
        return descend(w, gradient), loss
    return train(step)

def scene_nested():
    return train(jax.jit(lambda w, x, y: jitted(w, x, y)))

def scene_ahead_of_time():
    step = jax.jit(lambda w, x, y: update(w, x, y))
    return train(step.lower(weights(), *next(batches())).compile())

def scene_beside_accuracy():
    @jax.jit
    def step(w, x, y):
        new, loss = update(w, x, y)
        return new, (x > 0).mean(), loss
    return train(step, lambda accuracy, loss: loss)

def scene_named():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Metrics:
        accuracy: float
        loss: float
    @jax.jit
    def step(w, x, y):
        return w - jax.grad(objective)(w, x, y) / 9, Metrics((x > 0).mean(), objective(w, x, y))
    return train(step, lambda metrics: metrics.loss)

def scene_pmap():
    step = jax.pmap(update)
    w, losses = jnp.stack([weights()]), []
    for x, y in batches():
        w, loss = step(w, x[None], y[None])
        losses.append(float(np.mean(np.asarray(loss))))
    return losses

def scene_scan():
    def body(w, batch):
        return update(w, *batch)
    w, losses = weights(), []
    for x, y in batches(size=6):
        w, each = jax.lax.scan(body, w, (x.reshape(3, 2, 3), y.reshape(3, 2)))
        losses.append(float(np.mean(np.asarray(each))))
    return losses

def scene_two_players():
    other, v = jax.jit(lambda v, x, y: update(v, -x, y)), [weights()]
    def step(w, x, y):
        outputs = jitted(w, x, y)
        v[0], _ = other(v[0], x, y)
        return outputs
    return train(step)

def scene_accumulation():
    @jax.jit
    def accumulate(total, w, x, y):
        loss, gradient = jax.value_and_grad(objective)(w, x, y)
        return total + gradient, loss
    w, means, data = weights(), [], batches(3 * STEPS)
    for _ in range(STEPS):
        total, losses = weights(), []
        for _ in range(3):
            total, loss = accumulate(total, w, *next(data))
            losses.append(float(loss))
        w = descend(w, total)
        means.append(sum(losses) / 3)
    return means

def scene_no_loss():
    @jax.jit
    def step(w, x, y):
        return update(w, x, y)[0], (x > 0).mean()
    return train(step)

def scene_donated_sum():
    @functools.partial(jax.jit, donate_argnums=1)
    def step(w, totals, x, y):
        new, loss = update(w, x, y)
        return new, {"loss": totals["loss"] + loss}
    w, totals = weights(), {"loss": jnp.float32(0)}
    for x, y in batches():
        w, totals = step(w, totals, x, y)

def scene_same_parameters():
    saliency, w = jax.jit(jax.grad(lambda w, x, y: objective(w, x, y))), weights()
    for x, y in batches():
        saliency(w, x, y)

def scene_under_a_tracer():
    for x, y in batches():
        jax.eval_shape(lambda w: jitted(w, x, y), weights())

def scene_later_phase():
    train(jitted)
    later, w = jax.jit(lambda w, x, y: update(w, 2 * x, y)), weights()
    for x, y in batches(20):
        w, _ = later(w, x, y)
"""


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    return play(START + UNHARMED + OTHERS, tmp_path_factory.mktemp("jax"), turn=3)


@pytest.fixture(scope="module")
def scenes(played):
    return played[0]


@pytest.mark.parametrize(
    ("name", "samples"),
    [
        ("called", 4),
        ("donated", 4),
        ("beside_evaluation", 4),
        ("static_switch", 4),
        ("separate_update", 4),
        ("eager", 4),
        ("ahead_of_time", 4),
        ("beside_accuracy", 4),
        ("named", 4),
        ("two_players", 4),
        ("accumulation", 12),
        ("nested", None),
        ("pmap", None),
        ("scan", None),
    ],
)
def test_each_iteration_is_one_step_with_its_loss(scenes, name, samples):
    scene = scenes[name]
    assert scene.steps == 5
    assert scene.losses == pytest.approx(scene.result, rel=1e-6)
    assert scene.samples == [samples] * 5


@pytest.mark.parametrize("name", ["recompiled", "jitted_anew"])
def test_compiling_or_jitting_again_does_not_change_the_count(scenes, name):
    assert scenes[name].losses == scenes[name].result[0]


@pytest.mark.parametrize("name", ["no_loss", "donated_sum"])
def test_an_accuracy_or_a_running_sum_is_not_the_loss(scenes, name):
    assert scenes[name].losses == [None] * 5


@pytest.mark.parametrize("name", ["same_parameters", "under_a_tracer", "behaves"])
def test_what_trains_nothing_is_no_step(scenes, name):
    assert scenes[name].steps == 0


def test_another_function_takes_over_when_the_first_is_no_longer_called(scenes):
    assert scenes["later_phase"].steps == 5 + 12


def test_the_job_does_what_it_does_without_hooks(scenes, tmp_path):
    unhooked = play_unhooked(START + UNHARMED, tmp_path)
    assert {name: scenes[name].result for name in unhooked} == unhooked
    assert unhooked["frees_arrays"] == [True] * 6


def test_turns_end_at_steps(played):
    sent = played[1]
    assert (sent.hello["framework"], sent.asynchronous) == ("jax", True)
    assert sent.turn_ends[:2] == [2, 5]


def test_a_step_that_compiles_is_told(tmp_path):
    script = """
w = weights()
for step, (x, y) in enumerate(batches(8), 1):
    step == 6 and jax.jit(objective)(w, x, y)
    w, _ = jitted(w, x, y)
"""
    _, (sent,) = run_hooked(START + script, tmp_path)
    assert [step for step in sent.compiled if step > 2] == [6]


def test_an_attack_is_no_step_and_a_fault_leaves_the_job_running(scenes, tmp_path):
    script = """
attack = jax.jit(jax.grad(objective, argnums=1))
def step(w, x, y):
    for _ in range(3):
        attack(w, jnp.array(x), y)
    return jitted(w, x, y)
train(step)

import sys
sys.modules["_trainpace_hooks.loop"].loop._at_exit()  # sends what it has
sys.modules["_trainpace_hooks.jax_trees"].Layout.loss = None
print(train(jitted))
"""
    output, (sent,) = run_hooked(START + script, tmp_path, turn=1)
    losses = scenes["called"].result
    assert (sent.restarts, len(sent.steps), list(sent.losses.values())) == (1, 5, losses)
    assert (output.splitlines()[-1], len(sent.faults)) == (str(losses), 1)
