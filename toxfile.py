"""Lends each tox environment the packages of the Python that runs tox, so that torch is not installed again for each.

An environment's own packages come first, the freshly built wheel among them. Whatever is in neither place is installed.
"""

import sys
import sysconfig

from tox.plugin import impl
from tox.tox_env.runner import RunToxEnv


@impl
def tox_on_install(tox_env, arguments, section, of_type):
    if isinstance(tox_env, RunToxEnv) and tox_env.base_python.version_info[:2] == sys.version_info[:2]:
        (tox_env.env_site_package_dir() / "lent.pth").write_text(sysconfig.get_path("purelib") + "\n")
