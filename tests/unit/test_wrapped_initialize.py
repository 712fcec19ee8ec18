"""A framework that wraps `deepspeed.initialize` keeps its wrapper, whether `patch()` comes before or after."""

import functools

import deepspeed
import pytest
from harness import Setup, assert_ours_ran, train

import deepspeed_ext
from deepspeed_ext.runtime.engine import Engine
from deepspeed_ext.runtime.wrapped_initialize import stock_initialize

pytestmark = pytest.mark.ranks(2)
STOCK = deepspeed.initialize


@pytest.fixture(autouse=True)
def unpatched():
    yield
    deepspeed_ext.unpatch()
    deepspeed.initialize = STOCK


def call_with_clipping(original, calls, **arguments):
    """The number is quoted, which only our `initialize` reads."""
    calls.append(original)
    return original(**arguments | {"config": arguments["config"] | {"gradient_clipping": "0.3"}})


def closure(original, calls):
    return lambda **arguments: call_with_clipping(original, calls, **arguments)


class Callable:
    def __init__(self, original, calls):
        self.held = {"original": original, "calls": calls}

    def __call__(self, **arguments):
        return call_with_clipping(**self.held, **arguments)


WRAPPERS = {
    "closure": closure,
    "wraps": lambda original, calls: functools.wraps(original)(closure(original, calls)),
    "partial": lambda original, calls: functools.partial(call_with_clipping, original, calls),
    "object": Callable,
}


@pytest.mark.parametrize("order", ["wrap patch", "patch wrap", "patch wrap patch", "wrap patch patch wrap"])
@pytest.mark.parametrize("kind", WRAPPERS)
def test_both_run(kind, order):
    calls, setup = [], Setup(2, clip=0.3)
    for move in order.split():
        if move == "wrap":
            deepspeed.initialize = WRAPPERS[kind](deepspeed.initialize, calls)
        else:
            deepspeed_ext.patch()
    engine = setup.but(clip=0.0).engine(stock=True)
    assert len(calls) == order.count("wrap")
    setup.twin().train(1).assert_weights(train(engine, 1))
    assert_ours_ran(engine)


@pytest.mark.parametrize("kind", WRAPPERS)
def test_deepspeeds_function_is_found_if_the_wrapper_came_before_our_import(kind):
    deepspeed.initialize = WRAPPERS[kind](STOCK, [])
    assert stock_initialize.__wrapped__() is STOCK


def test_unpatch_leaves_the_wrapper_and_deepspeeds_function_is_untouched():
    deepspeed.initialize = wrapper = lambda **arguments: STOCK(**arguments)
    deepspeed_ext.patch()
    assert isinstance(Setup(2).engine(stock=True), Engine)
    with pytest.raises(AssertionError, match="requires a model"):
        deepspeed.initialize(config={})
    deepspeed_ext.unpatch()
    assert deepspeed.initialize is wrapper and not isinstance(Setup(2).engine(stock=True), Engine)


def test_a_wrapper_that_builds_its_own_engine_gets_a_warning():
    deepspeed.initialize = lambda **arguments: "its own"
    deepspeed_ext.patch()
    with pytest.warns(UserWarning, match="has not called it, so the engine is not ours"):
        assert deepspeed.initialize() == "its own"
