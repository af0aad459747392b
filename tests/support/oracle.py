"""Decides legality by running every iteration on symbolic inputs. It knows nothing of the checker.

`sizes` gives symbolic sizes and scalar parameters by name, and a verdict holds for those alone.

A *reduction* is a store `S[x] = S[x] op term`, in a block with a reduce axis, where `op` is one of
`COMBINERS` and the accumulator is one operand of a chain of `op`. Its updates of one cell may be
regrouped as long as they follow each other and differ only in reduce axes, provided that nothing
live reads a value that such an update goes on from. An update under a guard that depends on data
keeps its place.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

from support.terms import COMBINERS, Matcher, Term, apply, as_term, number
from tirsched.ir import (
    Allocate,
    Binary,
    Block,
    Buffer,
    Const,
    For,
    If,
    Let,
    Load,
    Select,
    Store,
    Var,
    operands,
    walk,
)

_DEFAULT_SIZES = (5, 3, 7, 4)


class OutOfBounds(IndexError):
    pass


def final_terms(program, sizes=None):
    """What each cell of each buffer parameter ends with, by (parameter's position, cell)."""
    return _Run(program, sizes).final_terms()


def same_result(before, after, sizes=None, any_axis=False):
    """Whether `after`, run in order, stays in bounds and computes what `before` does.

    Only the labels of `before` permit reassociation. Parallel marks are `loop_is_independent`'s.
    With `any_axis`, a reduction's updates of a cell may be regrouped whatever axes they differ in.
    """
    original = _Run(before, sizes, any_axis=any_axis)
    try:
        expected, actual = original.final_terms(), final_terms(after, original.sizes)
    except OutOfBounds:
        return False
    matcher = Matcher(original.reductions())
    return expected.keys() == actual.keys() and all(
        matcher.matches(expected[place], actual[place]) for place in expected
    )


def loop_is_independent(program, loop_var, sizes=None):
    """Whether the loop with this variable, or with this name, may be parallel.

    A scratch buffer is private when no live value of it enters or leaves an iteration. On any
    other, a cell that one iteration writes no other may touch.
    """
    (loop,) = (
        stmt
        for stmt in walk(*program.body)
        if isinstance(stmt, For) and loop_var in (stmt.var, stmt.var.name)
    )
    run = _Run(program, sizes, watched=loop)
    shared = set(program.buffers)
    for step in run.live_steps():
        shared.update(
            source.store.buffer
            for source in step.sources
            if source.store and source.iteration != step.iteration
        )
    return not any(
        memory.buffer in shared and len(touches) > 1 and any(touches.values())
        for (_, memory, _), touches in run.touches.items()
    )


@dataclass(eq=False)
class _Step:
    """One execution of a store, or one evaluation of a condition or of a named value."""

    iteration: tuple | None  # which run of the watched loop, and which iteration of that run
    sources: list = field(default_factory=list)  # the steps whose values it reads
    store: Store | None = None
    value: object = None
    # For the update of a reduction:
    group: tuple | None = None  # what must agree for two updates to be regrouped
    operands: list = field(default_factory=list)  # the accumulator comes first
    previous: "_Step | None" = None  # the update of the same group that it goes on from


@dataclass(eq=False)
class _Memory:
    buffer: Buffer
    shape: tuple
    position: int | None  # among the parameters
    last_writes: dict = field(default_factory=dict)

    def cells(self):
        return itertools.product(*map(range, self.shape))

    def value(self, cell):
        if cell in self.last_writes:
            return self.last_writes[cell].value
        if self.position is None:
            return Term("uninitialised", self.buffer.dtype)
        return Term("input", self.buffer.dtype, value=(self.position, *cell))


@dataclass(frozen=True)
class _Scope:
    reduces: bool = False  # inside a block with a reduce axis, and not in an init
    labels: tuple = ()  # the values of the enclosing blocks' other axes
    loops: tuple = ()  # the values of the loops inside the innermost block
    conditions: tuple = ()  # those that depend on data, as steps


class _Run:
    def __init__(self, program, sizes, watched=None, any_axis=False):
        self._any_axis = any_axis
        defaults = zip((size.name for size in program.sizes), itertools.cycle(_DEFAULT_SIZES))
        self.sizes = dict(defaults) | (sizes or {})
        self.touches = defaultdict(dict)  # by run, memory and cell: whether each iteration writes
        self._watched, self._iteration = watched, None
        self._values, self._definitions, self._memories = {}, {}, {}
        self._step = _Step(None)  # the one that is being evaluated
        self._roots = []  # what decides which statements run is live
        for position, var in itertools.chain(enumerate(program.params), enumerate(program.sizes)):
            if isinstance(var, Var) and var.name in self.sizes:
                self._values[var] = number(self.sizes[var.name], var.dtype)
            elif isinstance(var, Var):
                self._values[var] = Term("input", var.dtype, value=(position,))
        self._parameters = [
            self._allocate(param, position)
            for position, param in enumerate(program.params)
            if isinstance(param, Buffer)
        ]
        self._body(program.body, _Scope())

    def final_terms(self):
        return {
            (memory.position, cell): as_term(memory.value(cell), memory.buffer.dtype)
            for memory in self._parameters
            for cell in memory.cells()
        }

    def live_steps(self):
        pending = [step for memory in self._parameters for step in memory.last_writes.values()]
        pending += self._roots
        live = set()
        while pending:
            step = pending.pop()
            if step not in live:
                live.add(step)
                pending += step.sources
        return live

    def reductions(self):
        """The operands of each term that may be regrouped."""
        live = self.live_steps()
        partials = {step.previous for step in live if step.previous}
        observed = {
            source.store
            for step in live
            for source in step.sources[bool(step.previous) :]
            if source in partials
        }
        found = {}
        for last in live - partials:
            if last.group is not None and last.store not in observed and type(last.value) is Term:
                step, combined = last, []
                while step.previous:
                    combined += step.operands[1:]
                    step = step.previous
                found[last.value] = [as_term(x, last.value.dtype) for x in combined + step.operands]
        return found

    def _body(self, body, scope):
        for stmt in body:
            match stmt:
                case Store():
                    self._store(stmt, scope)
                case Let():
                    self._define(stmt.var, stmt.value, exact=False)
                case Allocate():
                    self._allocate(stmt.buffer, None)
                case For():
                    self._loop(stmt, scope)
                case If():
                    for holds, branch in ((True, stmt.body), (False, stmt.otherwise)):
                        if branch and (inner := self._assume(stmt.condition, holds, True, scope)):
                            self._body(branch, inner)
                case Block():
                    if inner := self._assume(stmt.guard, True, True, scope):
                        self._block(stmt, inner)
                case _:
                    raise NotImplementedError(f"the oracle cannot run a {type(stmt).__name__}")

    def _allocate(self, buffer, position):
        self._memories[buffer] = _Memory(buffer, tuple(map(self._bound, buffer.shape)), position)
        return self._memories[buffer]

    def _loop(self, loop, scope):
        start, run, outer = self._bound(loop.start), object(), self._iteration
        for value in range(start, start + self._bound(loop.extent)):
            self._values[loop.var] = value
            self._iteration = (run, value) if loop is self._watched else outer
            loops = (*scope.loops, value)
            self._body(loop.body, _Scope(scope.reduces, scope.labels, loops, scope.conditions))
        self._iteration = outer

    def _block(self, block, scope):
        for axis in block.axes:
            self._define(axis.var, axis.binding, exact=True)
        leading = list(itertools.takewhile(lambda stmt: isinstance(stmt, Allocate), block.body))
        self._body(leading, scope)
        reduce_axes = [axis for axis in block.axes if axis.kind == "reduce"]
        if block.init and all(self._bound(a.var) == self._bound(a.start) for a in reduce_axes):
            self._body(block.init, _Scope(conditions=scope.conditions))
        labels = tuple(self._values[axis.var] for axis in block.axes if axis.kind != "reduce")
        reduces = scope.reduces or bool(reduce_axes)
        inner = _Scope(reduces, scope.labels + labels, (), scope.conditions)
        self._body(block.body[len(leading) :], inner)

    def _assume(self, condition, holds, exact, scope):
        """The scope in which the condition is as `holds` says, or None if it never is."""
        step = self._evaluated(condition, exact)
        if type(step.value) is not Term:
            self._roots += [step] if step.sources else []
            return scope if bool(step.value) == holds else None
        step.value = step.value if holds else Term("not", "bool", [step.value])
        return _Scope(scope.reduces, scope.labels, scope.loops, (*scope.conditions, step))

    def _bound(self, expr):
        step = self._evaluated(expr, exact=True)
        if type(step.value) is Term:
            raise NotImplementedError("the oracle needs bounds that do not depend on data")
        self._roots += [step] if step.sources else []
        return step.value

    def _define(self, var, expr, exact):
        step = self._evaluated(expr, exact)
        self._values[var], self._definitions[var] = step.value, step.sources

    def _evaluated(self, expr, exact):
        self._step = _Step(self._iteration)
        self._step.value = self._evaluate(expr, exact)
        return self._step

    def _store(self, store, scope):
        self._step = step = _Step(self._iteration, store=store)
        spine = _path_to_accumulator(store) if scope.reduces and not scope.conditions else None
        if spine:
            group = store if self._any_axis else (store, scope.labels, scope.loops)
            self._update(step, spine, group)
        else:
            step.value = self._evaluate(store.value, exact=False)
        memory, dtype = self._memories[store.buffer], store.buffer.dtype
        index, cells = self._access(memory, store.indices, writes=True)
        for cell in cells:
            conditions = [condition.value for condition in scope.conditions]
            if Term in map(type, index):
                conditions.append(Term("is", "bool", [as_term(i, "int64") for i in index + cell]))
            written = step
            if conditions:
                old = [memory.last_writes[cell]] if cell in memory.last_writes else []
                values = [as_term(step.value, dtype), as_term(memory.value(cell), dtype)]
                value = Term("select", dtype, conditions + values)
                written = _Step(self._iteration, [step, *scope.conditions, *old], store, value)
            memory.last_writes[cell] = written

    def _update(self, step, spine, group):
        """Evaluates the accumulator first, so that its source, if any, is the step's first."""
        step.value = self._evaluate(spine[0], exact=False)
        step.group, step.operands = group, [step.value]
        if len(step.sources) == 1 and step.sources[0].group == group:
            step.previous = step.sources[0]
        for inner, outer in itertools.pairwise(spine):
            step.operands.append(self._evaluate(outer.b if outer.a is inner else outer.a, False))
            args = [step.value, step.operands[-1]]
            step.value = apply(outer, args if outer.a is inner else args[::-1], exact=False)

    def _access(self, memory, indices, writes):
        """The index, and the cells that it may mean."""
        index = tuple([self._evaluate(expr, exact=True) for expr in indices])
        if any(type(i) is not Term and not 0 <= i < n for i, n in zip(index, memory.shape)):
            raise OutOfBounds(f"{memory.buffer.name}{list(index)} is outside {memory.shape}")
        ranges = (range(n) if type(i) is Term else (i,) for i, n in zip(index, memory.shape))
        cells = list(itertools.product(*ranges))
        if self._iteration:
            run, iteration = self._iteration
            for cell in cells:
                touches = self.touches[run, memory, cell]
                touches[iteration] = touches.get(iteration) or writes
        return index, cells

    def _evaluate(self, expr, exact):
        match expr:
            case Var():
                self._step.sources += self._definitions.get(expr, ())
                return self._values[expr]
            case Const():
                return number(expr.value, expr.dtype)
            case Load():
                return self._load(self._memories[expr.buffer], expr.indices)
            case Select():
                return self._select(expr, exact)
            case Binary(op="and" | "or"):
                return self._logical(expr, exact)
        return apply(expr, [self._evaluate(operand, exact) for operand in operands(expr)], exact)

    def _load(self, memory, indices):
        index, cells = self._access(memory, indices, writes=False)
        self._step.sources += [memory.last_writes[c] for c in cells if c in memory.last_writes]
        if Term not in map(type, index):
            return memory.value(index)
        dtype = memory.buffer.dtype
        contents = [as_term(memory.value(cell), dtype) for cell in cells]
        return Term("gather", dtype, [i for i in index if type(i) is Term] + contents)

    def _select(self, select, exact):
        condition = self._evaluate(select.condition, exact)
        branches = (select.then, select.otherwise)
        if type(condition) is Term:
            values = [as_term(self._evaluate(branch, exact), select.dtype) for branch in branches]
            return Term("select", select.dtype, [condition, *values])
        if select.eager:
            # The other branch is accessed, but its value is dead.
            step = self._step
            self._evaluated(branches[bool(condition)], exact)
            self._step = step
        return self._evaluate(branches[not condition], exact)

    def _logical(self, expr, exact):
        open_terms = []
        for operand in (expr.a, expr.b):
            value = self._evaluate(operand, exact)
            if type(value) is Term:
                open_terms.append(value)
            elif bool(value) == (expr.op == "or"):
                return value
        if len(open_terms) == 2:
            return Term(expr.op, "bool", open_terms)
        return open_terms[0] if open_terms else value


def _path_to_accumulator(store):
    """The accumulator's load and the operations above it, if the store has a reduction's form."""
    if not isinstance(store.value, Binary) or store.value.op not in COMBINERS:
        return None
    accumulator, pending = Load(store.buffer, store.indices), [[store.value]]
    while pending:
        path = pending.pop()
        if path[0] == accumulator:
            return path
        if isinstance(path[0], Binary) and path[0].op == store.value.op:
            pending += [[operand, *path] for operand in operands(path[0])]
    return None
