import ctypes
import re
import subprocess

import pytest

from harness.processes import OUT, ROOT
from harness.signing import VECTORS, base64url, compile_c, expected, jose_sign, run, sha256

SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
VALGRIND = ["valgrind", "--quiet", "--error-exitcode=9", "--leak-check=full", "--errors-for-leak-kinds=definite"]
HEADER = ROOT / "ffi-c" / "include" / "tenantry.h"


def test_the_vectors_under_valgrind(tmp_path, vector_directory):
    def line(case):
        fields = ["op", "dest", "body", "signature", "sealed", "certificate", "action", "max_age"]
        values = {field: str(case.get(field, "")) for field in fields}
        return "".join((it if name in ("body", "sealed") else it.encode().hex()) + " " for name, it in values.items())

    replay = compile_c("ffi-c/tests/replay.c", tmp_path / "replay")
    output = run(*VALGRIND, replay, vector_directory, input="".join(line(case) + "\n" for case in VECTORS["cases"]))
    names = [case["name"] for case in VECTORS["cases"]]
    assert dict(zip(names, output.splitlines())) == {case["name"]: expected(case) for case in VECTORS["cases"]}


@pytest.mark.parametrize(
    "flags, runner",
    [pytest.param(SANITIZERS, [], id="sanitizers"), pytest.param([], VALGRIND, id="valgrind", marks=pytest.mark.long)],
)
def test_null_arguments_and_eight_threads(tmp_path, flags, runner):
    assert run(*runner, compile_c("ffi-c/tests/api.c", tmp_path / "api", *flags), cwd=tmp_path) == "passed\n"


def test_the_library_exports_the_header_and_the_tests_call_all_of_it():
    declared = set(re.findall(r"\b(tenantry_\w+)\((?!\*)", HEADER.read_text()))
    exported = set(run("nm", "--dynamic", "--defined-only", "--format=just-symbols", OUT / "libtenantry.so").split())
    assert exported == declared
    tested = "".join(path.read_text() for path in (ROOT / "ffi-c" / "tests").glob("*.c"))
    assert [name for name in declared if f"{name}(" not in tested] == []


@pytest.mark.parametrize("language, standard", [("c", "c99"), ("c++", "c++11")])
def test_the_header_stands_alone(language, standard):
    run("cc", "-x", language, f"-std={standard}", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-fsyntax-only", HEADER)


def test_a_nul_in_a_message_id_hides_nothing_that_follows_it(a1):
    library = ctypes.CDLL(OUT / "libtenantry.so")
    library.tenantry_node_open.restype = library.tenantry_verify.restype = ctypes.c_void_p
    library.tenantry_peer_message_id.restype = ctypes.c_char_p
    signature = jose_sign(a1.directory, "tenantry-msg", sha256=base64url(sha256()), dest="orders", jti="a\0b").encode()
    zero = ctypes.c_uint64(0)
    node = ctypes.c_void_p(library.tenantry_node_open(bytes(a1.directory), None, zero, None))
    signer = ctypes.c_void_p(library.tenantry_verify(node, None, zero, signature, b"orders", zero, None))
    assert library.tenantry_peer_message_id(signer).decode() == "a\ufffdb"
    library.tenantry_peer_free(signer)
    library.tenantry_node_free(node)


def test_the_example_linked_statically(tmp_path, east):
    example, source = tmp_path / "example", ROOT / "ffi-c" / "examples" / "sign_and_seal.c"
    libraries = run("pkg-config", "--static", "--cflags", "--libs", OUT / "tenantry.pc").split()
    libraries[libraries.index("-ltenantry")] = "-l:libtenantry.a"
    run("cc", "-Wall", "-Wextra", "-Werror", source, "-o", example, *libraries)
    output = run(example, tmp_path / "alice", tmp_path / "bob", east.token("--tenant", "acme", "--uses", "2"))
    assert output == "signed by acme|east|alice\nsealed by acme|east|bob: on their way\n"

    refused = subprocess.run([example, tmp_path / "c", tmp_path / "d", "junk"], capture_output=True, text=True)
    assert refused.returncode == 1 and "token" in refused.stderr
