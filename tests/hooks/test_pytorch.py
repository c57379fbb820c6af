"""What the PyTorch hooks report of a loop: its steps, and each one's loss, samples and wait."""

import pytest
from support.pytorch_scenes import outcome, play

# Each of these loops has 20 iterations.
STEPS = {
    "scheduled": """
        model, optimizer = build()
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3)
        for _ in range(20):
            train(model, optimizer)
            schedule.step()
    """,
    "closure": """
        model, optimizer = build()
        for _ in range(20):
            optimizer.step(lambda: loss_of(model).backward())
    """,
    "subclass": """
        class Twice(SGD):
            def step(self):
                super().step()
                loss_of(model).backward()
                super().step()
        model, optimizer = build(Twice)
        for _ in range(20):
            train(model, optimizer)
    """,
    "wrapping": """
        class Outer(torch.optim.Optimizer):
            def __init__(self, parameters, lr):
                super().__init__(parameters, {})
                self.inner = [SGD([p], lr) for p in self.param_groups[0]["params"]]
            def step(self):
                for inner in self.inner:
                    inner.step()
        model, optimizer = build(Outer)
        for _ in range(20):
            train(model, optimizer)
    """,
    "two_optimizers_one_of_them_seldom": """
        model = nn.Linear(4, 1)
        seldom, always = Adam([model.bias]), SGD([model.weight], 0.1)
        for i in range(20):
            loss_of(model).backward()
            if i % 2 == 0:
                seldom.step()
            always.step()
    """,
    "gan": """
        critic, generator = build(), build()
        for _ in range(20):
            train(*critic)
            train(*generator)
    """,
    "critic_loop_first": """
        critic, generator = build(), build()
        for _ in range(20):
            for _ in range(5):
                train(*critic)
            train(*generator)
    """,
    "critic_loop_last": """
        critic, generator = build(), build()
        for _ in range(20):
            train(*generator)
            for _ in range(5):
                train(*critic)
    """,
    "delayed_actor": """
        critic, actor = build(), build()
        for i in range(20):
            train(*critic)
            if i % 5 == 4:
                train(*actor)
    """,
    "second_optimizer_once_an_epoch": """
        network, temperature = build(), build()
        for _ in range(1):
            for _ in range(20):
                train(*network)
            train(*temperature)
    """,
    "in_backward": """
        model = nn.Linear(4, 1)
        optimizers = {p: SGD([p], 0.1) for p in model.parameters()}
        for p in optimizers:
            p.register_post_accumulate_grad_hook(lambda p: optimizers[p].step())
        for _ in range(20):
            loss_of(model).backward()
    """,
    "replaced": """
        model, first = build()
        second = Adam(model.parameters())
        for i in range(20):
            train(model, first if i < 7 else second)
    """,
    "made_anew": """
        for _ in range(20):
            train(*build())
    """,
    "group_by_group": """
        model, optimizer = build()
        for _ in range(20):
            train(model, optimizer)
            optimizer.step()
    """,
    "gradients_by_hand": """
        model, optimizer = build()
        for _ in range(20):
            model.weight.grad, = torch.autograd.grad(loss_of(model), [model.weight])
            optimizer.step()
    """,
    "after_a_dry_run": """
        with torch.device("meta"):
            train(*build())
        model, optimizer = build()
        for _ in range(20):
            train(model, optimizer)
    """,
    "beside_another_thread": """
        from concurrent.futures import ThreadPoolExecutor
        model, optimizer = build()
        with ThreadPoolExecutor(1) as pool:
            for _ in range(20):
                train(model, optimizer)
                pool.submit(lambda: train(*build())).result()
    """,
    "optimizer_in_a_worker": """
        def collate(rows):
            train(*build())
            return torch.stack(rows)
        model, optimizer = build()
        for x in loader(80, num_workers=1, collate_fn=collate):
            train(model, optimizer, x)
    """,
    "zero_redundancy": """
        from torch.distributed.optim import ZeroRedundancyOptimizer
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
        optimizer = ZeroRedundancyOptimizer(model.parameters(), Adam)
        for _ in range(20):
            train(model, optimizer)
    """,
}

# Each of these tells the loss of each step.
LOSSES = {
    "plain": """
        model, optimizer = build()
        told += [train(model, optimizer).item() for _ in range(5)]
    """,
    "divided": """
        model, optimizer = build()
        for _ in range(5):
            losses = [loss_of(model) for _ in range(4)]
            for loss in losses:
                (loss / 4).backward()
            optimizer.step()
            told.append(sum(losses).item() / 4)
    """,
    "undivided": """
        model, optimizer = build()
        for _ in range(5):
            losses = [loss_of(model) for _ in range(4)]
            for loss in losses:
                loss.backward()
            optimizer.step()
            told.append(sum(losses).item() / 4)
    """,
    "two_terms": """
        model, optimizer = build()
        for _ in range(5):
            real, fake = loss_of(model), loss_of(model)
            real.backward()
            fake.backward()
            model(torch.ones(2, 4)).backward(torch.ones(2, 1))
            optimizer.step()
            told.append((real + fake).item())
    """,
    "checkpointed": """
        from torch.utils.checkpoint import checkpoint
        model, optimizer = build()
        for _ in range(5):
            x = torch.randn(3, 4, requires_grad=True)
            loss = checkpoint(loss_of, model, x, use_reentrant=True)
            loss.backward()
            optimizer.step()
            told.append(loss.item())
    """,
    "lbfgs": """
        model, optimizer = build(torch.optim.LBFGS)
        x = torch.randn(8, 4)
        def closure():
            optimizer.zero_grad()
            loss = loss_of(model, x)
            loss.backward()
            return loss
        told += [optimizer.step(closure).item() for _ in range(3)]
    """,
    "scaled_with_overflows": """
        model, optimizer = build()
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        for i in range(9):
            optimizer.zero_grad()
            loss = loss_of(model)
            scaler.scale(loss).backward()
            if i % 4 == 0:
                model.bias.grad.fill_(float("inf"))
            scaler.step(optimizer)
            scaler.update()
            told.append(loss.item())
    """,
    "dtensor": """
        from torch.distributed.tensor import distribute_module, distribute_tensor, init_device_mesh
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        mesh = init_device_mesh("cpu", (1,))
        model = distribute_module(nn.Linear(4, 1), mesh)
        optimizer = SGD(model.parameters(), 0.1)
        for _ in range(2):
            x = distribute_tensor(torch.randn(3, 4), mesh)
            told.append(train(model, optimizer, x).to_local().item())
    """,
}

AHEAD = """
        def ahead(batches):
            batches = iter(batches)
            current = next(batches)
            for following in batches:
                yield current
                current = following
            yield current
"""
TWO_EPOCHS = """
        model, optimizer = build()
        for _ in range(2):
            for x in batches:
                train(model, optimizer, x)
"""
SAMPLES = {
    "short_last_batch": ("\n        batches = loader(10)" + TWO_EPOCHS, [4, 4, 2] * 2),
    "persistent_workers": (
        """
        batches = loader(10, num_workers=2, persistent_workers=True)
        next(iter(batches))"""
        + TWO_EPOCHS,
        [4, 4, 2] * 2,
    ),
    "batch_sampler_and_packing": (
        """
        batches = DataLoader(torch.randn(9, 4), batch_sampler=[[0], [1, 2, 3], [4, 5]],
                             collate_fn=lambda rows: sum(rows)[None])"""
        + TWO_EPOCHS,
        [1, 3, 2] * 2,
    ),
    "stream": (
        """
        class Rows(IterableDataset):
            def __iter__(self):
                return iter(torch.randn(10, 4))
        batches = DataLoader(Rows(), 4)"""
        + TWO_EPOCHS,
        [4, 4, 2] * 2,
    ),
    "loader_within_a_loader": (
        """
        class Batched(IterableDataset):
            def __iter__(self):
                return iter(loader(10))
        batches = DataLoader(Batched(), None)"""
        + TWO_EPOCHS,
        [4, 4, 2] * 2,
    ),
    "drawn_ahead": (
        AHEAD
        + """
        model, optimizer = build()
        batches = loader(14)
        for _ in range(2):
            for x in ahead(batches):
                train(model, optimizer, x)
        """,
        [None, 4, 4, 2, 4, 4, 4, 2],
    ),
    "window_drawn_ahead": (
        AHEAD
        + """
        from itertools import islice
        model, optimizer = build()
        batches = loader(30)
        for _ in range(2):
            epoch = ahead(batches)
            while window := list(islice(epoch, 3)):
                for x in window:
                    loss_of(model, x).backward()
                optimizer.step()
        """,
        [None, 12, 6, 12, 12, 6],
    ),
    "accumulated_across_epochs": (
        """
        model, optimizer = build()
        batches = loader(12)
        for i, x in enumerate(x for _ in range(4) for x in batches):
            loss_of(model, x).backward()
            if i % 2:
                optimizer.step()
        """,
        [8] * 6,
    ),
    "short_last_window": (
        """
        model, optimizer = build()
        batches = loader(20)
        for _ in range(2):
            for i, x in enumerate(batches):
                loss_of(model, x).backward()
                if i % 2 or i == 4:
                    optimizer.step()
        """,
        [8, 8, 4] * 2,
    ),
    "gan_on_one_batch": (
        """
        critic, generator = build(), build()
        for x in loader(16):
            train(*critic, x)
            train(*generator, x)
        """,
        [4] * 4,
    ),
    "evaluated": (
        """
        model, optimizer = build()
        batches, held_out = loader(12), loader(21, 7)
        for _ in range(2):
            for i, x in enumerate(batches):
                if i == 1:
                    [loss_of(model, x) for x in held_out]
                    loss_of(model, next(iter(held_out)))
                with torch.no_grad():
                    loss_of(model, next(iter(held_out)))
                train(model, optimizer, x)
            [loss_of(model, x) for x in batches]
        """,
        [4] * 6,
    ),
    "long_and_evaluated_in_part": (
        """
        model, optimizer = build()
        held_out = loader(21, 7)
        for i, x in enumerate(loader(82)):
            if i % 5 == 4:
                loss_of(model, next(iter(held_out)))
            train(model, optimizer, x)
        """,
        [4] * 20 + [2],
    ),
    "no_loader_and_a_second_phase": (
        """
        model, first = build()
        second = Adam(model.parameters())
        for i in range(9):
            train(model, *((first, torch.randn(3, 4)) if i < 6 else (second, torch.randn(8, 4))))
        """,
        [None] + [3] * 5 + [None] * 3,
    ),
    "two_loaders": (
        """
        model, optimizer = build()
        for x, y in zip(loader(16), loader(32, 8)):
            train(model, optimizer, torch.cat([x, y]))
        """,
        [None] * 4,
    ),
    "no_loader": (
        """
        model, optimizer = build()
        for i in range(20):
            for _ in range(2):
                nn.MSELoss()(model(torch.randn(5, 4)).flatten(), torch.ones(5)).backward()
            model(torch.randn(9, 4))
            optimizer.step()
            if i == 6:
                next(iter(loader(7, 7)))
        assert nn.Module.__call__.__module__ == "torch.nn.modules.module"
        """,
        [None] + [10] * 19,
    ),
    "no_loader_and_two_passes_over_a_batch": (
        """
        model, optimizer = build()
        for x in torch.randn(4, 5, 4):
            loss_of(model, x).backward()
            train(model, optimizer, x)
        """,
        [None, 5, 5, 5],
    ),
    "no_loader_and_a_size_that_varies": (
        """
        model, optimizer = build()
        for rows in range(1, 7):
            train(model, optimizer, torch.randn(rows, 4))
        """,
        [None, 2, None, None, None, None],
    ),
    "no_loader_and_time_first": (
        """
        model = nn.RNN(4, 1)
        optimizer = SGD(model.parameters(), 0.1)
        for _ in range(4):
            model(torch.randn(7, 2, 4))[0].sum().backward()
            optimizer.step()
        """,
        [None] * 4,
    ),
}

# The hooks' clock is replaced by one that only the data advances: by 1 a row, and 100 a start.
CLOCKED = """
        now = [0.0]
        sys.modules["_trainpace_hooks.pytorch"].perf_counter = lambda: now[0]
        class Slow(IterableDataset):
            def __iter__(self):
                now[0] += 100
                return (now.__setitem__(0, now[0] + 1) or row for row in torch.randn(6, 4))
        batches, held_out = DataLoader(Slow(), 2), DataLoader(Slow(), 2)
"""
ANOTHER_FRAMEWORK = (
    CLOCKED
    + """
        from _trainpace_hooks.loop import Framework, loop
        other = Framework()
        other.precedence = %d
        model, optimizer = build()
        for _ in range(2):
            for x in batches:
                %s
                loop.claim(other) and loop.end_step()
            list(held_out)
    """
)
# Of four GPUs, the third has held tensors.
GPUS = """
        model, optimizer = build()
        torch.cuda.is_initialized = lambda: True
        torch.cuda.is_current_stream_capturing = lambda: False
        torch.cuda.device_count = lambda: 4
        torch.cuda.max_memory_allocated = lambda device: device == 2
        torch.cuda.synchronize = told.append
"""
OTHERS = {
    "waits": CLOCKED
    + """
        model, optimizer = build()
        for _ in range(2):
            for x in batches:
                train(model, optimizer, x)
            list(held_out)
    """,
    "under_keras": ANOTHER_FRAMEWORK % (2, "loop.claim(other), train(model, optimizer, x)"),
    "feeding_jax": ANOTHER_FRAMEWORK % (0, "pass"),
    "no_optimizer": """
        model = nn.Linear(4, 1)
        for x in loader(20):
            loss_of(model, x).backward()
            model.weight.data -= model.weight.grad
    """,
    "gpus": GPUS
    + """
        for _ in range(5):
            train(model, optimizer)
            told.append("step")
    """,
    "cuda_graph": GPUS
    + """
        class Graph(torch.cuda.CUDAGraph):
            __new__ = lambda kind: object.__new__(kind)
            __init__ = replay = __del__ = lambda self: None
            _tracker = None
        torch._C._CUDAGraph.capture_end = lambda self: None
        graph, other = Graph(), Graph()
        train(model, optimizer)
        torch.cuda.is_current_stream_capturing = lambda: True
        train(model, optimizer)
        graph.capture_end()
        other.capture_end()
        torch.cuda.is_current_stream_capturing = lambda: False
        for _ in range(4):
            other.replay()
            graph.replay()
    """,
    "scaled_and_then_changed": """
        model, optimizer = build()
        scaler = torch.amp.GradScaler("cpu")
        for _ in range(3):
            (scaler.scale(loss_of(model)) / 2).backward()
            scaler.step(optimizer)
            scaler.update()
    """,
}


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    samples = {name: source for name, (source, _) in SAMPLES.items()}
    return play(STEPS | LOSSES | samples | OTHERS, tmp_path_factory.mktemp("scenes"), turn=3)


@pytest.mark.parametrize("name", STEPS)
def test_an_iteration_is_one_step(played, name):
    sent, _ = outcome(played, name)
    assert len(sent.steps) == 20


def test_a_handwritten_update_is_left_to_the_log(played):
    assert outcome(played, "no_optimizer")[0] is None


@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_is_the_one_that_the_script_would_print(played, name):
    sent, losses = outcome(played, name)
    assert len(sent.steps) == len(losses)
    assert sent.losses == pytest.approx(dict(enumerate(losses, 1)), rel=1e-5)


def test_a_loss_that_cannot_be_unscaled_is_not_reported(played):
    sent, _ = outcome(played, "scaled_and_then_changed")
    assert (len(sent.steps), sent.losses) == (3, {})


@pytest.mark.parametrize("name", SAMPLES)
def test_samples_are_right_or_unknown(played, name):
    assert outcome(played, name)[0].samples == SAMPLES[name][1]


def test_the_wait_has_an_epochs_start_and_no_evaluation(played):
    assert outcome(played, "waits")[0].waits == [102, 2, 2] * 2


def test_nothing_is_added_to_the_steps_of_a_framework_on_top(played):
    sent, _ = outcome(played, "under_keras")
    assert (sent.samples, sent.waits, sent.losses) == ([None] * 6, [None] * 6, {})


def test_a_framework_that_a_loader_feeds_gets_its_wait(played):
    sent, _ = outcome(played, "feeding_jax")
    assert (sent.samples, sent.waits[2:]) == ([None] * 6, [2, 102, 2, 2])


def test_only_a_gpu_in_use_is_waited_for_and_only_as_a_turn_ends(played):
    sent, events = outcome(played, "gpus")
    assert events == [2, "step", "step", "step", 2, "step", "step"]
    assert sent.asynchronous
    assert not outcome(played, "plain")[0].asynchronous


def test_a_cuda_graph_steps_when_it_is_replayed_and_not_when_it_is_captured(played):
    sent, _ = outcome(played, "cuda_graph")
    assert (len(sent.steps), list(sent.losses)) == (5, [1])


def test_the_rank_is_that_of_the_process_group(played):
    assert outcome(played, "zero_redundancy")[0].hello["rank"] == 0
    assert outcome(played, "plain")[0].hello["rank"] is None
