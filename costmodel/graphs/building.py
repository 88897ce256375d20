"""Chooses and builds the programs of a graph's tasks. One with symbolic sizes gets a program for each scale."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from collectors.builder import Builder, Executable
from collectors.device import Device
from collectors.program import Pointer, Program, Scratch
from costmodel.graphs.built import BuiltRoutine, TaskVersions, Version
from costmodel.graphs.graph import Graph, LibraryNode
from costmodel.graphs.routines.registry import routine_calls
from costmodel.kernels.frozen_steps import split
from costmodel.kernels.schedule import Schedule
from costmodel.programs import catalog
from costmodel.programs.errors import TuningError
from costmodel.search.network import NetworkScheduler
from costmodel.tasks.affine import volume
from costmodel.tasks.errors import TaskError
from costmodel.tasks.expressions import resized
from costmodel.tasks.formula import Reduce, walk
from costmodel.tasks.operators import Operator
from costmodel.tasks.symbols import Point, Scope, hint

# The cost model also chooses for a network that has about so many times the work that it has at the hints.
SCALES = (4, 1 / 4, 16, 1 / 16, 0)
MIN_SCALE_APART = 2.5  # a task whose work changes less keeps the version that it has
MAX_SYMBOL_GROWTH = 16
BISECTIONS = 12

Counts = Mapping[TaskVersions, int]  # how often the network runs each task


class VersionBuilder:
    """Adds versions to a graph's tasks. Those of one task pack its frozen operands in one layout, if they can."""

    def __init__(self, scheduler: NetworkScheduler, device: Device, scope: Scope | None) -> None:
        self._scheduler = scheduler
        self._device = device
        self._scope = scope
        self._builder = Builder()

    def choose(
        self, counts: Counts, point: Point, layouts: Mapping[TaskVersions, Hashable], *, timed: bool, searched: bool
    ) -> dict[TaskVersions, Schedule]:
        tasks = {programs: resized(programs.task, point) for programs in counts}
        task_counts: Counter[Operator] = Counter()
        for programs, task in tasks.items():
            task_counts[task] += counts[programs]
        wanted = {tasks[programs]: layout for programs, layout in layouts.items() if programs in tasks and layout}
        schedules = self._scheduler.choose(task_counts, timed, wanted, searched)
        return {programs: schedules[task] for programs, task in tasks.items()}

    def add(self, chosen: Mapping[TaskVersions, Schedule], point: Point) -> None:
        """Builds each schedule as a version, for the shapes that are like this one."""
        lowered = {programs: self._lowered(programs.task, schedule, point) for programs, schedule in chosen.items()}
        executables = built_programs([program for _, program, _ in lowered.values()], self._builder)
        for (programs, (task, _, scope)), executable in zip(lowered.items(), executables, strict=True):
            (parameters, packing), (_, computing) = split(catalog.parameters(task), executable)
            version = Version(
                schedule=chosen[programs],
                layout=catalog.packed_layout(task, chosen[programs]),
                packing=(parameters, _at_hints(packing)),
                computing=computing,
                scope=scope,
                work=max(1, point(programs.work)),
            )
            programs.versions.append(version)

    def add_other_scales(self, counts: Counts, layouts: Mapping[TaskVersions, Hashable]) -> None:
        for point in self._other_scales(counts):
            lacking = {programs: count for programs, count in counts.items() if _lacks_version(programs, point)}
            self._add_predicted(lacking, point, {**layouts, **_held_layouts(counts)})

    def add_version(self, programs: TaskVersions, point: Point) -> Version:
        self._add_predicted({programs: 1}, point, _held_layouts([programs]))
        return programs.versions[-1]

    def _add_predicted(self, counts: Counts, point: Point, layouts: Mapping[TaskVersions, Hashable]) -> None:
        self.add(self.choose(counts, point, layouts, timed=False, searched=False), point)

    def _other_scales(self, counts: Counts) -> Iterator[Point]:
        """Shapes with all symbols grown or shrunk alike, at which the graph still holds."""
        scope = self._scope
        if scope is None:
            return

        def grown(factor: float) -> Point:
            sizes = zip(scope.hints, scope.lowest, strict=True)
            return Point([size if lowest is None else max(lowest, round(size * factor)) for size, lowest in sizes])

        def work(point: Point) -> int:
            return sum(count * point(programs.work) for programs, count in counts.items())

        hinted_work = work(grown(1))
        for scale in SCALES:
            near, far = 1.0, MAX_SYMBOL_GROWTH if scale > 1 else 0.0
            for _ in range(BISECTIONS):
                middle = (near + far) / 2
                point = grown(middle)
                if point.satisfies(scope) and (work(point) <= scale * hinted_work) == (scale > 1):
                    near = middle
                else:
                    far = middle
            yield grown(near)

    def _lowered(self, task: Operator, schedule: Schedule, point: Point) -> tuple[Operator, Program, Scope | None]:
        """Lowering decides as it would at this point, and notes its guards in a scope of their own."""
        if self._scope is None or not task.formula.is_symbolic:
            return task, catalog.program(task, schedule, self._device), None
        scope = Scope(point.values, self._scope.lowest)
        moved = Point(scope.symbols)
        try:
            symbolic = resized(task, moved)
            return symbolic, catalog.program(symbolic, schedule, self._device), scope
        except (TaskError, IndexError):
            # Sizes that happen to be equal here gave the task a form that it lacks in general.
            pinned = resized(task, lambda size: int(moved(size)))
            return pinned, catalog.program(pinned, schedule, self._device), scope


def work_of(task: Operator) -> int:
    """Its values and its reductions' terms."""
    statements = task.formula.statements
    reductions = [part for part in walk(*(statement.value for statement in statements)) if isinstance(part, Reduce)]
    terms = sum(volume(reduction.free) * volume(reduction.indices) for reduction in reductions)
    return terms + sum(volume(statement.indices) for statement in statements)


def _held_layouts(tasks: Iterable[TaskVersions]) -> dict[TaskVersions, Hashable]:
    return {programs: programs.layout for programs in tasks if programs.layout}


def built_routines(graph: Graph, device: Device) -> dict[LibraryNode, BuiltRoutine]:
    calls = routine_calls(graph, device)
    programs = built_programs([call.program for call in calls.values()], Builder())
    return {
        node: BuiltRoutine(call.buffers, built) for (node, call), built in zip(calls.items(), programs, strict=True)
    }


def built_programs(programs: Sequence[Program], builder: Builder) -> list[Executable]:
    executables = []
    for built in builder.link(programs):
        if not isinstance(built, Executable):
            raise TuningError(f"a kernel does not build ({built.status}): {built.message}")
        executables.append(built)
    return executables


def _lacks_version(programs: TaskVersions, point: Point) -> bool:
    nearest = programs.nearest(point)
    work = max(1, point(programs.work))
    return nearest is None or abs(math.log(nearest.work / work)) > math.log(MIN_SCALE_APART)


def _at_hints(program: Executable) -> Executable:
    """Packing gives the same bytes at every shape, so it runs at one."""

    def fixed(place: Pointer | Scratch) -> Pointer | Scratch:
        return replace(place, size_bytes=hint(place.size_bytes)) if isinstance(place, Scratch) else place

    return Executable(tuple((binary, launch.moved(fixed)) for binary, launch in program.steps))
