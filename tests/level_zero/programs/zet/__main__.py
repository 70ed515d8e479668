"""Plays a scene, and prints the functions that succeeded in it. With no name, it lists the scenes."""

import json
import sys

import collecting  # noqa: F401
import debugging  # noqa: F401
import extensions  # noqa: F401
from rig import SCENES, Rig

if len(sys.argv) == 1:
    print(json.dumps({name: vars(scene) for name, scene in SCENES.items()}))
else:
    rig = Rig()
    SCENES[sys.argv[1]](rig)
    print(*rig.succeeded)
