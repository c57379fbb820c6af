"""The steps, losses and samples of real Keras loops, on JAX and on PyTorch."""

from importlib.util import find_spec

import pytest
from support.scenes import play, play_unhooked

if not find_spec("keras"):  # importing it would need a backend
    pytest.skip("Keras is not installed", allow_module_level=True)

# With a rate of zero, a step's own loss can be worked out from its batch.
START = """
import threading
import keras, numpy as np

X = np.linspace(0, 2, 54, dtype="float32").reshape(18, 3)
Y = np.zeros((18, 1), "float32")

def own_losses(size=4):
    return [float((X[at : at + size].sum(1) ** 2).mean()) for at in range(0, 18, size)]

def make(kind=keras.Model, rate=0.0, **options):
    x = keras.Input((3,))
    model = kind(x, keras.layers.Dense(1, kernel_initializer="ones")(x))
    model.compile(keras.optimizers.SGD(rate), "mse", **options)
    return model

def fit(model, **options):
    return model.fit(X, Y, batch_size=4, shuffle=False, **{"verbose": 0, **options}).history

shared = make()
"""
UNHARMED = """
def scene_learns():
    in_main_thread = set()
    class Watch(keras.callbacks.Callback):
        async_safe = True
        def on_train_batch_end(self, batch, logs):
            in_main_thread.add(threading.current_thread() is threading.main_thread())
    class Fail(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            raise KeyError("the script's own")
    class Counted(keras.Model):
        def state_sync(self):
            syncs.append(1)
            if keras.backend.backend() == "jax":
                super().state_sync()
    syncs, model = [], make(Counted, rate=0.01)
    history = fit(model, callbacks=[Watch()]) | {"syncs": len(syncs)}
    try:
        fit(model, callbacks=[Fail()])
    except KeyError as error:
        return [history, list(in_main_thread), str(error), model.get_weights()[0].tolist()]
"""
OTHERS = """
def scene_fit():
    fit(shared, epochs=2, validation_data=(X[:4], Y[:4]), verbose=1)
    print()
    shared.predict(X[:4], verbose=0)
    return own_losses() * 2

def scene_generator():
    data = ((X[at : at + 4], Y[at : at + 4]) for at in range(0, 18, 4))
    shared.fit(data, shuffle=False, verbose=0)
    return own_losses()

def scene_evaluated_in_mid_epoch():
    class Evaluate(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            if batch == 1:
                self.model.evaluate(X[:4], Y[:4], verbose=0)
    fit(shared, callbacks=[Evaluate()])
    return own_losses()[:2] + [None] * 3

def scene_several_per_call():
    fit(make(steps_per_execution=2))
    return [None, own_losses(8)[0], None, *own_losses(8)[1:]]

def scene_own_train_step():
    class Raw(keras.Model):
        def train_step(self, *given):
            x = given[-1][0]
            logs = {"loss": keras.ops.mean(keras.ops.sum(x, 1) ** 2)}
            return (logs, given[0]) if len(given) == 2 else logs
    fit(make(Raw))
    return own_losses()

def scene_train_on_batch():
    for at in range(0, 18, 4):
        shared.train_on_batch(X[at : at + 4], Y[at : at + 4])
        shared.test_on_batch(X[:4], Y[:4])
    return own_losses()

def scene_eager_optimizers():
    if keras.backend.backend() != "jax":
        first = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
        second = keras.optimizers.SGD()
        a, b = keras.Variable(1.0), keras.Variable(1.0)
        for _ in range(5):
            first.apply([keras.ops.ones(())], [a])
            second.apply_gradients([(keras.ops.ones(()), b)])
"""


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """On one backend the job takes turns, and on the other it runs freely."""
    return {
        backend: play(
            START + UNHARMED + OTHERS,
            tmp_path_factory.mktemp(backend),
            turn=turn,
            env={"KERAS_BACKEND": backend},
        )
        for backend, turn in [("jax", 1), ("torch", None)]
    }


@pytest.fixture(params=["jax", "torch"])
def scenes(request, played):
    return played[request.param][0]


@pytest.mark.parametrize(
    "name",
    [
        "fit",
        "generator",
        "evaluated_in_mid_epoch",
        "several_per_call",
        "own_train_step",
        "train_on_batch",
    ],
)
def test_each_batch_is_one_step_with_its_own_loss(scenes, name):
    scene = scenes[name]
    assert scene.samples == [4, 4, 4, 4, 2] * (2 if name == "fit" else 1)
    assert scene.losses == [loss and pytest.approx(loss, rel=1e-4) for loss in scene.result]
    assert (None in scene.waits) == (name == "train_on_batch")


def test_eager_optimizers_make_one_step_together(played):
    assert played["torch"][0]["eager_optimizers"].steps == 5


def test_the_steps_are_those_of_keras_and_end_turns(played):
    on_jax, on_torch = played["jax"][1], played["torch"][1]
    assert on_jax.hello["framework"] == on_torch.hello["framework"] == "keras"
    assert on_jax.turn_ends[:10] == list(range(1, 11))
    assert not on_torch.asynchronous


def test_the_job_does_what_it_does_without_hooks(played, tmp_path):
    unhooked = play_unhooked(START + UNHARMED, tmp_path, env={"KERAS_BACKEND": "jax"})["learns"]
    assert played["jax"][0]["learns"].result == unhooked
    assert unhooked[1:3] == [[False], '"the script\'s own"']
