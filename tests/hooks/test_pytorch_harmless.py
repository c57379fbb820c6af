"""A PyTorch job does with hooks just what it does without, compiled or not."""

import pytest
from support.pytorch_scenes import outcome, play

COMPILED = """
        from torch._dynamo.utils import counters
        compiled = lambda function, **more: torch.compile(function, backend="eager", **more)
        class Plain(torch.optim.Optimizer):
            def __init__(self, parameters, lr):
                super().__init__(parameters, {"lr": lr})
            @torch.no_grad()
            def step(self):
                for p in self.param_groups[0]["params"]:
                    p.sub_(p.grad, alpha=0.01)
        %s
        for x in %s:
            step(x)
        told += [dict(counters["stats"]), dict(counters["frames"])]
        told += [sum(counters["graph_break"].values()), model.weight.tolist()]
"""
BATCHES, TENSORS = "loader(24)", "torch.randn(6, 4, 4)"
WHOLE = "step = compiled(lambda x: train(model, optimizer, x))"
ONLY_STEP = (
    "optimizer.step = compiled(optimizer.step%s); step = lambda x: train(model, optimizer, x)"
)
COMPILING = {
    "model": COMPILED
    % (
        "model, optimizer = build(); fast = compiled(model, fullgraph=True); "
        "step = lambda x: train(fast, optimizer, x)",
        TENSORS,
    ),
    "optimizer": COMPILED % ("model, optimizer = build(Adam); " + ONLY_STEP % "", BATCHES),
    "optimizer_in_one_graph": COMPILED
    % ("model, optimizer = build(Plain); " + ONLY_STEP % ", fullgraph=True", BATCHES),
    "whole_step": COMPILED % ("model, optimizer = build(); " + WHOLE, TENSORS),
    "whole_step_with_no_break_in_the_optimizer": COMPILED
    % ("model, optimizer = build(Plain); " + WHOLE, BATCHES),
}

SEEDED = """
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
        optimizer = Adam(model.parameters())
        for x in %s:
            told.append(train(model, optimizer, x).item().hex())
        told += [model[0].weight.tolist(), torch.rand(1).item()]
"""
OBSERVING = {
    "seeded": SEEDED % "loader(40, shuffle=True, num_workers=1)",
    "seeded_with_no_loader": SEEDED % "torch.randn(6, 3, 4)",
    "copies": """
        import inspect, io, pickle
        model, optimizer = build(Adam)
        batches = loader(8)
        for x in torch.randn(4, 3, 4):
            train(model, optimizer, x)
            next(iter(batches))
            for thing in (model, optimizer, batches):
                torch.save(thing, io.BytesIO())
                told += [sorted(vars(thing)), sorted(vars(copy.deepcopy(thing)))]
                told.append(b"trainpace" in pickle.dumps(thing))
        told += [str(inspect.signature(optimizer.step)), optimizer.step.__doc__]
        told += [inspect.getsource(optimizer.step), str(optimizer.state_dict())]
    """,
    "warnings_and_errors": """
        class Fussy(SGD):
            def step(self, error=None):
                warnings.warn("from the step", stacklevel=3)
                if error:
                    raise error
        class Longer(IterableDataset):
            __len__ = lambda self: 1
            __iter__ = lambda self: iter(torch.randn(2, 4))
        model, optimizer = build(Fussy)
        batches = DataLoader(Longer())
        len(batches)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for x in batches:
                train(model, optimizer, x)
                try:
                    optimizer.step(error := KeyboardInterrupt())
                except KeyboardInterrupt as raised:
                    told.append([raised is error, raised.__context__])
        told += [[os.path.basename(warning.filename), warning.lineno] for warning in caught]
    """,
    "dispatch": """
        from torch.utils._python_dispatch import TorchDispatchMode
        class Functions(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, arguments=(), keywords=None):
                told.append(function.__name__)
                return function(*arguments, **(keywords or {}))
        class Operators(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
                told.append(function.__name__)
                return function(*arguments, **(keywords or {}))
        model, optimizer = build()
        for mode in (Functions, Operators, Functions, Operators):
            with mode():
                train(model, optimizer)
    """,
    "tracing": """
        model, optimizer = build()
        for x in torch.randn(3, 3, 4):
            train(model, optimizer, x)
            outer = nn.Sequential(model, nn.ReLU())
            told += [torch.fx.symbolic_trace(outer).code, torch.jit.script(outer)(x).tolist()]
            told.append([node.kind() for node in torch.jit.trace(outer, x).graph.nodes()])
            told.append(torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x).tolist())
    """,
    "lifetimes": """
        import gc, weakref
        gc.disable()
        model, optimizer = build()
        for _ in range(4):
            x = torch.randn(3, 4)
            loss = loss_of(model, x)
            loss.backward(retain_graph=True)
            optimizer.step()
            references = [weakref.ref(x), weakref.ref(loss)]
            del x, loss
            told.append([reference() is None for reference in references])
        references = [weakref.ref(model), weakref.ref(optimizer)]
        del model, optimizer
        told.append([reference() is None for reference in references])
    """,
}
FAULTY = {
    "faulty": """
        model, optimizer = build()
        for i in range(6):
            told.append(train(model, optimizer).item())
            if i == 1 and "_trainpace_hooks" in sys.modules:
                sys.modules["_trainpace_hooks.pytorch_losses"].Losses.add = lambda *_: 1 / 0
        told.append(nn.Module.__call__.__module__)
    """
}


@pytest.fixture(scope="module")
def hooked(tmp_path_factory):
    return play(COMPILING | OBSERVING | FAULTY, tmp_path_factory.mktemp("hooked"), turn=2)


@pytest.fixture(scope="module")
def unhooked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unhooked")
    return play(COMPILING | OBSERVING | FAULTY, folder, env={"TRAINPACE_HOOK_SOCKET": ""})


@pytest.mark.parametrize("name", COMPILING)
def test_compiled_code_has_steps_and_the_same_graphs(hooked, unhooked, name):
    sent, told = outcome(hooked, name)
    assert (None, told) == outcome(unhooked, name)
    assert told[0]["unique_graphs"]
    assert len(sent.steps) == len(sent.losses) == 6
    assert 1 in sent.compiled
    assert max(sent.compiled) < 6


@pytest.mark.parametrize("name", OBSERVING)
def test_the_script_sees_no_difference(hooked, unhooked, name):
    sent, told = outcome(hooked, name)
    assert (None, told) == outcome(unhooked, name)
    assert told
    assert sent.steps


def test_a_fault_switches_the_hooks_off_and_no_more(hooked, unhooked):
    sent, told = hooked["faulty"]
    assert sent.faults == ["ZeroDivisionError: division by zero"]
    assert (None, told) == outcome(unhooked, "faulty")
