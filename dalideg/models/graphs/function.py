"""`GraphedFunction`: capture a function when that is safe, verify the graph, and otherwise run eagerly."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from dalideg.base.errors import InputError
from dalideg.models.graphs.cuda import CaptureError, CudaRecorder
from dalideg.models.graphs.host_state import HostState, snapshot_host_generators
from dalideg.models.graphs.tracing import Trace, trace_operations

logger = logging.getLogger("dalideg")

RECORDERS: dict[str, Any] = {"cuda": CudaRecorder}  # by device type
MAX_GRAPH_COUNT = 8  # per function; further input shapes run eagerly
CAPTURE_CALL = 2  # the first call initializes lazy state, such as an optimizer's
VERIFICATION_INTERVAL = 2000  # calls
# Relative errors that allow for nondeterministic kernels. With deterministic algorithms they are 0.
OUTPUT_TOLERANCE = 0.01
UPDATE_TOLERANCE = 0.1


class _Graph(NamedTuple):
    arguments: list[Any]  # the tensors among them are the graph's input buffers
    replay: Callable[[], torch.Tensor]
    trace: Trace
    host_state: HostState

    def run(self, arguments: Sequence[Any]) -> torch.Tensor:
        for buffer, argument in zip(self.arguments, arguments, strict=True):
            if isinstance(buffer, torch.Tensor):
                buffer.copy_(argument)
        return self.replay().clone()


class GraphedFunction:
    """A function that returns one tensor, with a graph for each combination of input shapes.

    The first three calls with given shapes run eagerly. The second one is captured, and the third verifies
    the graph against the eager result, as does every VERIFICATION_INTERVAL-th call after it.
    """

    def __init__(
        self,
        function: Callable[..., torch.Tensor],
        model: nn.Module,
        device: torch.device,
        mode: str | bool,
        description: str,
        list_extra_state: Callable[[], Iterable[torch.Tensor]] = tuple,
    ) -> None:
        """Wrap `function`, whose arguments are tensors and hashable values.

        Args:
            function: It may modify only the tensors of `model` and of `list_extra_state`.
            model: The module that it runs.
            device: The device of its tensors.
            mode: The `cuda_graph` setting. If it is True, a failure to capture raises InputError.
            description: The function's name in messages.
            list_extra_state: Returns the other tensors that it modifies.
        """
        self._function = function
        self._model = model
        self._device = device
        self._is_required = mode is True
        self._description = description
        self._list_extra_state = list_extra_state
        self._call_counts: Counter[Any] = Counter()
        self._graphs: dict[Any, _Graph] = {}
        self.replay_count = 0
        self._recorder = RECORDERS[device.type](device) if mode and device.type in RECORDERS else None
        if self._is_required and not self._recorder:
            raise InputError(f"cuda_graph true requires a CUDA device; got {device.type}")

    @property
    def is_enabled(self) -> bool:
        return self._recorder is not None

    @property
    def is_replaying(self) -> bool:
        """Whether a verified graph is in use."""
        return self.is_enabled and self.replay_count > 0

    def disable(self, reason: str) -> None:
        """Run eagerly from now on, and report `reason`."""
        if not self._recorder:
            return
        self._recorder = None
        self._graphs.clear()
        if self._is_required and not self.replay_count:
            raise InputError(
                f"{self._description} cannot run as a CUDA graph, because {reason}; use --cuda_graph auto"
            )
        logger.warning(
            "%s runs without a CUDA graph%s, because %s.",
            self._description.capitalize(),
            f" after {self.replay_count:,} replays" if self.replay_count else "",
            reason,
        )

    def __call__(self, *arguments: Any) -> torch.Tensor:
        if not self._recorder:
            return self._function(*arguments)
        key = tuple(
            (value.shape, value.stride(), value.dtype) if isinstance(value, torch.Tensor) else value
            for value in arguments
        )
        self._call_counts[key] += 1
        call_count = self._call_counts[key]
        is_verified_call = (call_count - CAPTURE_CALL - 1) % VERIFICATION_INTERVAL == 0
        if is_verified_call:
            self.check_host_state()
        if graph := self._graphs.get(key):
            if is_verified_call:
                return self._run_and_verify(graph, arguments)
            self.replay_count += 1
            return graph.run(arguments)
        if call_count != CAPTURE_CALL or len(self._graphs) == MAX_GRAPH_COUNT:
            return self._function(*arguments)
        output = self._run_and_check_host_state(arguments)
        if self._recorder:
            with self._disable_on_error():
                self._graphs[key] = self._capture_graph(arguments)
        return output

    @contextmanager
    def _disable_on_error(self) -> Iterator[None]:
        """Treat any failure as a reason not to use graphs, since the same call works eagerly."""
        try:
            yield
        except CaptureError as error:
            self.disable(str(error))
        except Exception as error:
            self.disable(f"capturing it failed ({type(error).__name__}: {str(error).partition('\n')[0]})")

    def _run_and_check_host_state(self, arguments: Sequence[Any]) -> torch.Tensor:
        state, generators = HostState(self._model), snapshot_host_generators(self._device)
        output = self._function(*arguments)
        if not generators.equals(snapshot_host_generators(self._device)):
            self.disable("it draws random numbers on the host")
        if not state.equals(HostState(self._model)):
            self.disable("it changes Python state")
        return output

    def check_host_state(self) -> None:
        """Stop using the graphs if other code has changed the model's Python state since their capture."""
        if self._graphs:
            state = HostState(self._model)
            if not all(state.equals(graph.host_state) for graph in self._graphs.values()):
                self.disable("its Python state changes between calls")

    def _list_state(self) -> list[torch.Tensor]:
        tensors = [*HostState(self._model).tensors, *self._list_extra_state()]
        return [tensor.detach() for tensor in tensors if tensor.layout == torch.strided and tensor.numel()]

    @contextmanager
    def _restore_state(self) -> Iterator[list[torch.Tensor]]:
        """Yield copies of the state's tensors. On exit, restore them and the generators."""
        tensors = self._list_state()
        copies = [tensor.clone() for tensor in tensors]
        try:
            with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
                yield copies
        finally:
            for tensor, copy in zip(tensors, copies, strict=True):
                if not torch.equal(tensor, copy):
                    tensor.copy_(copy)

    def _trace_dry_run(self, arguments: Sequence[Any]) -> Trace:
        """Trace a call and undo it, because tracing can select other kernels and so change the rounding."""
        with self._restore_state():
            return trace_operations(partial(self._function, *_clone_tensors(arguments)), self._device)

    def _capture_graph(self, arguments: Sequence[Any]) -> _Graph:
        assert self._recorder
        trace = self._trace_dry_run(arguments)
        if trace.capture_error:
            raise CaptureError(trace.capture_error)

        def warm_up() -> None:
            with self._restore_state():
                self._function(*_clone_tensors(arguments))

        # With zero inputs, any result that is computed at capture time fails the verification.
        buffers = [
            torch.zeros_like(value) if isinstance(value, torch.Tensor) else value for value in arguments
        ]
        replay = self._recorder.record_graph(partial(self._function, *buffers), warm_up)
        return _Graph(buffers, replay, trace, HostState(self._model))

    def _run_and_verify(self, graph: _Graph, arguments: Sequence[Any]) -> torch.Tensor:
        """Replay `graph` and undo it, then return the eager result after comparing the two."""
        with self._disable_on_error():
            if self._trace_dry_run(arguments) != graph.trace:
                raise CaptureError("its operations differ between calls")
            with self._restore_state() as initial_state:
                replayed_output = graph.run(arguments)
                replayed_state = [tensor.clone() for tensor in self._list_state()]
        output = self._run_and_check_host_state(arguments)
        if self._recorder and not (
            _outputs_match(output, replayed_output)
            and _updates_match(initial_state, self._list_state(), replayed_state)
        ):
            self.disable("the graph's result differs from the eager result")
        return output


def _clone_tensors(values: Sequence[Any]) -> list[Any]:
    return [value.clone() if isinstance(value, torch.Tensor) else value for value in values]


def _compute_distance(first: torch.Tensor, second: torch.Tensor | None = None) -> float:
    """Return the Euclidean distance to `second` or to zero. Non-finite values count as zero."""
    first, second = (
        tensor.double().nan_to_num(0, 0, 0)
        for tensor in (first, torch.zeros_like(first) if second is None else second)
    )
    return float((first - second).norm())


def _get_tolerance(tolerance: float) -> float:
    return 0 if torch.are_deterministic_algorithms_enabled() else tolerance


def _outputs_match(expected: torch.Tensor, actual: torch.Tensor) -> bool:
    return _compute_distance(expected, actual) <= _get_tolerance(OUTPUT_TOLERANCE) * _compute_distance(
        expected
    )


def _updates_match(
    initial: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], actual: Sequence[torch.Tensor]
) -> bool:
    """Compare each tensor's update. The errors are averaged, since some gradients are only rounding noise."""
    weighted_error = element_count = 0.0
    for before, expected_after, actual_after in zip(initial, expected, actual, strict=True):
        error = _compute_distance(expected_after, actual_after)
        update = _compute_distance(expected_after, before)
        if error or update:
            weighted_error += before.numel() * error / max(update, error)
            element_count += before.numel()
    return weighted_error <= _get_tolerance(UPDATE_TOLERANCE) * element_count
