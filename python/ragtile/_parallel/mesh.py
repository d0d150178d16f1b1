"""The mesh that experts are spread over."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ragtile._tensor.distributed import is_dtensor


def mesh_of(group: "dist.ProcessGroup | None", device: torch.device) -> DeviceMesh:
    """It is on the experts' kind of device, unless the group can exchange rows only on another."""
    if dist.get_rank(group) < 0:
        raise ValueError("this process is not in group; only its ranks may make the module")
    members: Any = group or dist.group.WORLD
    kinds = [kind.type for kind in members._device_types]
    return DeviceMesh.from_group(members, device.type if device.type in kinds else min(kinds))


def mesh_on(mesh: DeviceMesh, device: torch.device) -> DeviceMesh:
    return DeviceMesh.from_group(mesh.get_group(), device.type, mesh_dim_names=mesh.mesh_dim_names)


def checked_mesh(
    mesh: DeviceMesh | None, group: "dist.ProcessGroup | None", device: torch.device
) -> DeviceMesh:
    if mesh is None:
        return mesh_of(group, device)
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh is of type {type(mesh).__name__}; it must be a DeviceMesh")
    if group is not None:
        raise ValueError("both group and mesh are given; pass only one")
    if mesh.ndim != 1:
        raise ValueError(
            f"mesh has {mesh.ndim} dimensions; pass the one that splits the experts, as mesh['ep']"
        )
    return mesh


def as_dtensor(local: Tensor, mesh: DeviceMesh) -> Tensor:
    from torch.distributed.tensor import DTensor, Shard

    return DTensor.from_local(local.detach().contiguous(), mesh, [Shard(0)], run_check=False)


def _place_of(shard: Any) -> str:
    """A pickled mesh remembers the place of the rank that saved it."""
    mesh = shard.device_mesh
    return f"{list(mesh.get_coordinate())} in a mesh of {list(mesh.shape)}"


def check_own(name: str, stored: object, own: Tensor) -> None:
    if is_dtensor(stored) and _place_of(stored) != _place_of(own):
        raise ValueError(
            f"the state holds the {name} of rank {_place_of(stored)}, but this is rank "
            f"{_place_of(own)}; load each rank's own state, or use torch.distributed.checkpoint"
        )
