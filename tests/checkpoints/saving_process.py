"""`saving_process.py FOLDER INDEX PORT` is one of two processes of a program. Prints a report."""

import json
import pathlib
import sys
import time

import jax
import numpy as np

from jax_megamoe.checkpoints import load_moe, save_adapters, save_moe
from jax_megamoe.checkpoints.shards import Shard
from jax_megamoe.layers.moe.moving import placed_again

root, process, port = pathlib.Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
source, mesh = root / "source", jax.make_mesh((2,), ("ep",))
write_shard, report = Shard.write, {}


def slowly(*arguments):
    time.sleep(1)
    write_shard(*arguments)


def on_a_full_disk(*arguments):
    raise OSError(28, "No space left on device")


def own_part_is(array, whole):
    (shard,) = array.addressable_shards
    return bool(np.array_equal(shard.data, np.asarray(whole)[shard.index]))


with jax.set_mesh(mesh):
    config, arrays = load_moe(root / "uneven", 1, mesh=mesh)
report["uneven"] = own_part_is(arrays["up"], load_moe(root / "uneven", 1)[1]["up"])
report["uneven dtype"] = str(arrays["up"].dtype)

config, arrays = load_moe(source, range(2), mesh=mesh, lora_rank=2, quantize="int4")
arrays["up_lora_b"] += 1
save_adapters(root / "adapters", config, arrays, source, range(2))
found = load_moe(source, range(2), adapters=root / "adapters")[1]
report["adapters"] = all(own_part_is(array, found[key]) for key, array in arrays.items())

placed = placed_again(config, arrays, [7, 0, 5, 2, 3, 1, 6, 7, 4, 0])
save_adapters(root / "placed", *placed, source, range(2))
found = load_moe(source, range(2), adapters=root / "placed")[1]
report["placed"] = all(own_part_is(array, found[key]) for key, array in arrays.items())

with jax.set_mesh(mesh):
    config, arrays = load_moe(source, range(2), mesh=mesh)
    arrays["up"] *= 2
    Shard.write = slowly
    save_moe(source, config, arrays, source, range(2))
report["model"] = own_part_is(arrays["up"], load_moe(source, range(2))[1]["up"])

Shard.write = on_a_full_disk
try:
    save_moe(root / "copy", config, arrays | {"down": arrays["down"] * 2}, source, range(2))
except OSError as error:
    report["error"] = str(error)
print(json.dumps(report))
