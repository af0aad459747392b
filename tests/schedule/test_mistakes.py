"""A newcomer's likely mistakes are refused in words that say what to write instead."""

import pytest

import tirsched
from tirsched import Schedule, ScheduleError, Trace
from tirsched.schedule.trace import INSTEAD_OF_TVM

TEXT = """
@T.prim_func
def dense(A: T.Buffer((8, 6)), B: T.Buffer((6, 4)), D: T.Buffer((8, 4))):
    C = T.alloc_buffer((8, 4))
    for i, j, k in T.grid(8, 4, 6):
        with T.block("C"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                C[vi, vj] = 0.0
            C[vi, vj] += A[vi, vk] * B[vk, vj]
    for i, j in T.grid(8, 4):
        with T.block("D"):
            vi, vj = T.axis.remap("SS", [i, j])
            D[vi, vj] = T.max(C[vi, vj], 0.0)
"""
DENSE = tirsched.parse(TEXT)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("sch.reorder([j, i])", "unpack them: *loops"),
        ("sch.fuse((i, j))", "unpack them: *loops"),
        ("sch.merge([i, row])", "unpack them: *loops"),
        ("sch.fuse(i, column)", 'loop i ("C") and loop j ("D") are not nested'),
        ("sch.split(i, [-1, 4])", "None is the one to be inferred"),
        ("sch.bind(i, 'blockIdx.x'); sch.split(i, [2, 4])", "before binding it"),
        ("sch.bind(i, 'blockIdx.x'); sch.loop_partition(i, [2])", "before binding it"),
        ("sch.decompose_reduction('C', k); sch.reorder(k, j)", '("C_init", "C_update")'),
        ("sch.compute_at('C', i)", "a loop of its consumer, not one of its own"),
        ("sch.reverse_compute_at('D', row)", "a loop of its producer, not one of its own"),
        ("sch.blockize('C')", "takes a loop or a list of blocks, not 'C'"),
        ("sch.blockize(None)", "takes a loop or a list of blocks, not None"),
        ("sch.reindex('C', 'Q')", "has no buffer 'Q'; it has A, B, C"),
        ("sch.transform_layout('C', 'C', lambda x: (x,))", "takes 1 index, not 2"),
        ("sch.transform_layout('C', 'C', lambda x, y: (x / 2, y))", "divide with //"),
        ("sch.transform_layout('C', 'C', lambda x, y: (2**x, y))", "no powers"),
        ("sch.transform_layout('C', 'C', lambda x, y: (min(x, 3), y))", "T.min and T.max"),
        ("sch.transform_layout('C', 'C', lambda x, y: (x, [1, 0][y]))", "or looked up"),
        ("sch.transform_layout('C', 'C', lambda x, y: (x * y, y))", "x * y is not affine"),
        ("sch.annotate(i, 'tirsched.intrinsic', 1)", "cannot be the name of an annotation"),
        ("Schedule(sch)", "use its copy()"),
        ("Schedule(lambda A: None)", "@T.prim_func"),
    ],
)
def test_a_refusal_says_what_to_do(code, message):
    sch = Schedule(DENSE)
    names = dict(zip(("i", "j", "k", "row", "column"), sch.get_loops("C") + sch.get_loops("D")))
    with pytest.raises(ScheduleError) as refusal:
        exec(code, {"sch": sch, "Schedule": Schedule, **names})
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("B", lambda sch, buffer: sch.cache_read("C", buffer, "local")),
        ("B", lambda sch, buffer: sch.reindex("C", buffer)),
        ("C", lambda sch, buffer: sch.cache_write("C", buffer, "local")),
        ("C", lambda sch, buffer: sch.set_scope("C", buffer, "local")),
        ("C", lambda sch, buffer: sch.storage_align("C", buffer, 0, 8, 1)),
        ("C", lambda sch, buffer: sch.transform_layout("C", buffer, lambda x, y: (y, x))),
    ],
)
def test_a_buffer_may_be_given_as_itself(name, step):
    by_name = Schedule(DENSE)
    block = by_name.get("C")
    views = [access.buffer for access in block.reads + block.writes]
    step(by_name, name)
    for buffer in (buffer for buffer in (*views, *DENSE.buffers) if buffer.name == name):
        sch = Schedule(DENSE)
        step(sch, buffer)
        assert (sch.program, sch.trace) == (by_name.program, by_name.trace)


def test_what_is_not_a_program_or_a_schedule():
    with pytest.raises(TypeError, match="tirsched.parse"):
        tirsched.check(TEXT)
    with pytest.raises(TypeError, match="@T.prim_func"):
        tirsched.build(lambda: None)
    with pytest.raises(TypeError, match="applied to a Schedule, not to a Program"):
        Trace().apply_to_schedule(DENSE)
    with pytest.raises(ValueError, match="shape must be"):
        tirsched.library.conv2d(5, 16)


@pytest.mark.parametrize("name", INSTEAD_OF_TVM)
def test_a_trace_names_the_nearest_to_what_only_tvm_has(name):
    with pytest.raises(AttributeError, match=f"lacks TVM's {name}; use"):
        getattr(Trace(), name)
