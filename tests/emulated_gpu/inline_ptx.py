"""Turns CUDA source into C++ for the host: each inline PTX instruction becomes a call into ptx.h."""

import re

STRING = r'"(?:[^"\\]|\\.)*"'
OPERAND = r"(-?\w+|%\d+)"
# `@` stands for an operand, `@@` for a list in braces, and `T` for the element type. Their values are \1, \2, ...
INSTRUCTIONS = {
    "cvt.rn.Tx2.f32 @, @, @": r"\2 = ptx::pack<ptx::\1>(\3, \4)",
    "cvt.rn.T.f32 @, @": r"\2 = ptx::\1::narrow(\3)",
    "cvt.f32.T @, @": r"\2 = ptx::\1::widen(\3)",
    "bar.sync @, @": r"ptx::named_barrier(\1, \2)",
    "cp.async.cg.shared.global [@], [@], @, @": r"ptx::cp_async(\1, \2, \3, \4)",
    "cp.async.commit_group": "ptx::cp_async_commit()",
    "cp.async.wait_group @": r"ptx::cp_async_wait(\1)",
    "ldmatrix.sync.aligned.m8n8.x4.shared.b16 @@, [@]": r"ptx::ldmatrix(false, {&&\1}, \2)",
    "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 @@, [@]": r"ptx::ldmatrix(true, {&&\1}, \2)",
    "stmatrix.sync.aligned.m8n8.x4.shared.b16 [@], @@": r"ptx::stmatrix(\1, {\2})",
    "mma.sync.aligned.m16n8k16.row.col.f32.T.T.f32 @@, @@, @@, @@": r"ptx::mma<ptx::\1>({&&\3}, {\4,\5})",
    "mbarrier.init.shared::cta.b64 [@], @": r"ptx::mbarrier_init(\1, \2)",
    "mbarrier.arrive.shared::cta.b64 _, [@]": r"ptx::mbarrier_update(\1, host::me->rank, 1, 0)",
    "mbarrier.arrive.expect_tx.shared::cta.b64 _, [@], @": r"ptx::mbarrier_update(\1, host::me->rank, 1, \2)",
    "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [@], @; @!done bra again; }": (
        r"ptx::mbarrier_wait(\1, \2)"
    ),
    "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, @, @; mbarrier.arrive.shared::cluster.b64 _, [remote]; }": (
        r"ptx::mbarrier_update(\1, \2, 1, 0)"
    ),
    "barrier.cluster.arrive; barrier.cluster.wait": "ptx::cluster_wait()",
    "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [@], [@, @@], [@]": (
        r"ptx::tma_load(\1, \2, \3, \4, 1 << host::me->rank)"
    ),
    "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
    "[@], [@, @@], [@], @": r"ptx::tma_load(\1, \2, \3, \4, \5)",
    "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes [@], [@, @@], [@], @@": (
        r"ptx::tma_im2col(\1, \2, \3, \4, \5)"
    ),
    "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [@, @@], [@]": r"ptx::tma_store(\1, \2, \3)",
    "wgmma.mma_async.sync.aligned.m64nNk16.f32.T.T @@, @, @, @, 1, 1, @, @": (
        r"ptx::wgmma<ptx::\1>({&&\3}, \4, \5, \6, \7, \8)"
    ),
}
# TMA and wgmma finish at once here, so these have nothing to order; and there are no registers to share out.
IGNORED = (
    r"(setmaxnreg|prefetch\.tensormap|fence\.|griddepcontrol|cp\.async\.bulk\.prefetch"
    r"|wgmma\.(fence|commit_group|wait_group)|cp\.async\.bulk\.(commit|wait)_group)[^;]*"
)


def for_host(source):
    """`source` is preprocessed."""
    source = re.sub(
        r"extern static (?:__attribute__\S+ )?char (\w+)\[\];", r"char* const \1 = host::dynamic_shared();", source
    )
    pieces, done = [], 0
    for start in re.finditer(r"\basm(?: volatile)?\(", source):
        end = _closing(source, start.end())
        pieces += [source[done : start.start()], _statement(source[start.end() : end])]
        done = end + 1
    return "".join([*pieces, source[done:]])


def _closing(text, at):
    depth = 1
    for token in re.compile(f"{STRING}|[()]").finditer(text, at):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if not depth:
            return token.start()
    raise ValueError("an asm statement does not end")


def _statement(text):
    strings = re.match(rf"(\s*{STRING})+", text)
    code = "".join(string[1:-1] for string in re.findall(STRING, strings[0]))
    starts = [match.end() for match in re.compile(r'"[=+]?[a-z]"\s*\(').finditer(text, strings.end())]
    operands = [f"({text[start : _closing(text, start)]})" for start in starts]
    code = re.sub(IGNORED, "", code).strip("; ")
    if not code:
        return "(void)0"
    for form, call in INSTRUCTIONS.items():
        if match := re.fullmatch(_pattern(form), code):
            call = re.sub(r"&&([^}]*)", lambda listed: listed[1].replace("%", "&%"), match.expand(call))
            return re.sub(r"%(\d+)", lambda number: operands[int(number[1])], call)
    raise ValueError(f"the emulation has no instruction {code!r}")


def _pattern(form):
    meanings = {"@@": r"\{([^}]*)\}", "@!": "@!", "@": OPERAND, "T": "(b?f16)", "N": r"\d+"}
    return re.sub("|".join(meanings), lambda sign: meanings[sign[0]], re.escape(form))
