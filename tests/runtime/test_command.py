import subprocess
import sys

from tilecore.__main__ import main
from tilecore.runtime import cache

FOR_TILELANG = """
import sys
import tilelang.math
from tilelang.errors import ProgramError
import tilecore

def test_names():
    assert tilelang is tilecore and ProgramError is tilecore.errors.ProgramError
    assert tilelang.errors.__spec__.name == "tilecore.errors"

if __name__ == "__main__":
    test_names()
    print(tilelang.math.cdiv(int(sys.argv[2]), 2))
"""


def python(*arguments, cwd):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)


def test_the_alias_works_only_when_asked_for(tmp_path):
    (tmp_path / "test_script.py").write_text(FOR_TILELANG)
    assert python("-m", "tilecore", "run", "test_script.py", "--help", "7", cwd=tmp_path).stdout == "4\n"
    assert "1 passed" in python("-m", "pytest", "-p", "tilecore.as_tilelang", cwd=tmp_path).stdout
    assert python("-c", "import tilecore, tilelang; assert tilelang is tilecore", cwd=tmp_path).returncode == 1


def test_listings_and_doctor(capsys, monkeypatch):
    monkeypatch.setattr(cache, "_enabled", True)
    monkeypatch.setenv("TILECORE_PLUGINS", "cuda_sm90")
    for command, expected in {
        "plugins": "tilecore_cuda_sm90.plugin",
        "targets": "wgmma",
        "doctor": "sm_90: a kernel gave the right result",
    }.items():
        assert main([command]) == 0
        assert expected in capsys.readouterr().out
    assert main(["run", "no_such_script.py"]) == 2
    assert "no script" in capsys.readouterr().err
