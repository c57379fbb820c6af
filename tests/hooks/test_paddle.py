"""The steps, losses and samples of real Paddle loops."""

from pathlib import Path

import pytest
from support.scenes import play, play_unhooked

PADDLE = Path(__file__).resolve().parents[2] / ".venv/paddle"
SCRIPT = """
import numpy as np, paddle
from paddle.nn.functional import mse_loss

class Data(paddle.io.Dataset):
    def __len__(self):
        return 18
    def __getitem__(self, index):
        return np.full(3, index / 18, "float32"), np.full(1, index % 2, "float32")

def start(kind=paddle.optimizer.Adam, **options):
    paddle.seed(0)
    model = paddle.nn.Linear(3, 1)
    return model, kind(0.1, parameters=model.parameters()), paddle.io.DataLoader(
        Data(), **{"batch_size": 4, **options}
    )

def train(update, model, optimizer, loader):
    losses = []
    for x, y in loader:
        loss = mse_loss(model(x), y)
        update(loss, optimizer)
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses

def plainly(loss, optimizer):
    loss.backward()
    optimizer.step()

def scene_after_evaluation():
    model, optimizer, loader = start()
    for x, _ in paddle.io.DataLoader(Data(), batch_size=7):
        model(x)
    return train(plainly, model, optimizer, loader)

def scene_workers():
    return train(plainly, *start(paddle.optimizer.AdamW, num_workers=1, use_shared_memory=False))

def scene_minimize():
    def update(loss, optimizer):
        loss.backward()
        optimizer.minimize(loss)
    return train(update, *start(paddle.optimizer.SGD))

def scene_wrapped():
    model, inner, loader = start()
    return train(plainly, model, paddle.incubate.LookAhead(inner), loader)

def scene_to_static():
    model, optimizer, loader = start()
    return train(plainly, paddle.jit.to_static(model, full_graph=True), optimizer, loader)

def scene_skipped_by_a_scaler():
    class Skipping(paddle.amp.GradScaler):  # on a CPU, the real one switches itself off
        def __init__(self):
            super().__init__()
            self._enable, self._scale = True, paddle.to_tensor(1024.0)
        def _unscale(self, optimizer):
            self._found_inf = True
    scaler = Skipping()
    scaler._optimizer_states = __import__("collections").defaultdict(
        paddle.amp.grad_scaler._refresh_optimizer_state
    )
    class Opaque:
        def clear_grad(self):
            pass
    def update(loss, optimizer):
        scaler.scale(loss).backward()
        scaler.step(optimizer)
    model, _, loader = start()
    return train(update, model, Opaque(), loader)

def scene_two_optimizers():
    other, second, _ = start()
    def update(loss, optimizer):
        plainly(loss, optimizer)
        plainly(other(paddle.ones([1, 3])).mean(), second)
    return train(update, *start())

def scene_fit():
    network, optimizer, loader = start()
    losses = []
    class Record(paddle.callbacks.Callback):
        def on_train_batch_end(self, step, logs):
            losses.append(float(np.ravel(logs["loss"])[0]))
    model = paddle.Model(network)
    model.prepare(optimizer, paddle.nn.MSELoss())
    model.fit(loader, Data(), verbose=0, callbacks=[Record()])
    return losses

def scene_accumulation():
    model, optimizer, loader = start(batch_size=3)
    parts = []
    for index, (x, y) in enumerate(loader):
        loss = mse_loss(model(x), y) / 2
        loss.backward()
        parts.append(float(loss))
        if index % 2:
            optimizer.step()
    return [a + b for a, b in zip(parts[::2], parts[1::2])]

def scene_time_first():
    def collate(samples):
        return [np.stack(part)[None] for part in zip(*samples)]
    return train(plainly, *start(collate_fn=collate))

def scene_raises():
    try:
        start()[1].minimize("no loss")
    except AssertionError as error:
        return str(error)

def scene_static():
    paddle.enable_static()
    x = paddle.static.data("x", [None, 3])
    loss = paddle.static.nn.fc(x, 1).square().mean()
    evaluation = paddle.static.default_main_program().clone()
    paddle.optimizer.SGD(0.1).minimize(loss)
    executor, feed = paddle.static.Executor(), {"x": np.ones((4, 3), "float32")}
    executor.run(paddle.static.default_startup_program())
    losses = []
    for _ in range(5):
        losses.append(float(executor.run(feed=feed, fetch_list=[loss])[0]))
        executor.run(evaluation, feed=feed)
    return losses
"""


@pytest.fixture(scope="module")
def python():
    if not list(PADDLE.glob("lib/*/site-packages/paddle")):
        pytest.skip("PaddlePaddle is not installed in .venv/paddle")
    return str(PADDLE / "bin/python")


@pytest.fixture(scope="module")
def scenes(tmp_path_factory, python):
    scenes, sent = play(SCRIPT, tmp_path_factory.mktemp("paddle"), python, turn=2)
    assert (sent.hello["framework"], sent.turn_ends[:3]) == ("paddle", [1, 3, 5])
    return scenes


@pytest.mark.parametrize(
    "name",
    [
        "after_evaluation",
        "workers",
        "minimize",
        "wrapped",
        "to_static",
        "skipped_by_a_scaler",
        "two_optimizers",
        "fit",
    ],
)
def test_each_batch_is_one_step_with_its_loss_samples_and_wait(scenes, name):
    scene = scenes[name]
    assert scene.samples == [4, 4, 4, 4, 2]
    assert scene.losses == scene.result
    assert None not in scene.waits


def test_accumulated_batches_are_one_step(scenes):
    scene = scenes["accumulation"]
    assert (scene.samples, scene.losses) == ([6, 6, 6], scene.result)


@pytest.mark.parametrize("name", ["time_first", "static"])
def test_samples_that_are_not_known_are_left_out(scenes, name):
    assert (scenes[name].samples, scenes[name].losses) == ([None] * 5, scenes[name].result)


def test_the_job_does_what_it_does_without_hooks(scenes, python, tmp_path):
    unhooked = play_unhooked(SCRIPT, tmp_path, python)
    assert {name: scene.result for name, scene in scenes.items()} == unhooked
    assert (scenes["raises"].steps, unhooked["raises"]) == (0, "The loss should be an Tensor.")
