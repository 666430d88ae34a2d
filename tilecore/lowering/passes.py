"""The order of the passes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from .. import ir
from ..strategy import Decline
from .context import Context, from_plugins
from .emit.addresses import compute_addresses
from .emit.findings import note_findings
from .emit.guards import guard_last_trips, hoist_guards
from .emit.occupancy import free_the_registers
from .emit.promotion import promote_scalars
from .emit.scheduled import in_forks, lower_forks, lower_signals
from .emit.selects import select_among_registers
from .emit.speculation import flatten_choices, speculate_exponentials
from .emit.unrolling import unroll_short_loops
from .forms import (
    add_stages,
    exits_to_branches,
    find_copy_loops,
    inline_lookups,
    merge_tuples,
    name_lookups,
    recover_grid,
    split_result_loops,
    stage_element_loads,
)
from .ordering.barrier_ids import allocate_barrier_ids
from .ordering.barriers import place_barriers
from .ordering.memory import plan_shared_memory
from .ordering.waits import place_waits
from .planner import order_loops, pace_groups, plan_after_layouts, plan_before_layouts
from .planner.early_loads import start_loads_early
from .planner.hand_rings import stage_hand_rings
from .planner.registers_ahead import load_registers_ahead
from .planner.tile_scheduler import lower_tile_loops, rasterize_grid
from .program.budgets import check_budgets
from .program.gathers import flatten_gathers
from .program.local_views import resolve_local_views
from .program.overflow import wrap_overflow
from .program.owners import assign_fragments
from .program.refusals import refuse_mistakes
from .program.rolling import roll_repeats
from .program.sealing import seal_divergent_code
from .program.teams import find_teams
from .program.uniform_operands import check_uniform_operands
from .program.updates import update_once
from .program.variables import forward_stores, name_assumed_elements, name_settled_variables
from .tiles.conversions import infer_layouts
from .tiles.eviction import choose_evictions
from .tiles.fragment_loads import share_loaded_operands, stage_fragment_loads
from .tiles.fragments import place_fragments, resolve_fragment_views
from .tiles.memory_layouts import lay_out_memory
from .tiles.normalize import drop_unlaunched_body, name_loaded_operands, stage_tile_operations
from .tiles.operations import lower_tile_operations
from .tiles.private_tiles import keep_tiles_in_registers
from .tiles.products import choose_products
from .tiles.reducers import hoist_tallies
from .tiles.running_sums import defer_running_sums
from .tiles.staged_tiles import stage_loaded_tiles
from .tiles.vectorize import vectorize

Pass = Callable[[ir.Kernel, Context], ir.Kernel]


def _schedules(stage: str) -> Pass:
    def apply_schedules(kernel: ir.Kernel, context: Context) -> ir.Kernel:
        for schedule in sorted(from_plugins(context, "tilecore_schedules"), key=lambda each: (each.rank, each.name)):
            if (
                schedule.stage == stage
                and context.options.allows(schedule.name)
                and context.options.allows("schedules")
            ):
                result = schedule.apply(kernel, context)
                if isinstance(result, Decline):
                    context.note("schedule", f"{schedule.name} declined: {result.reason}", kernel.location)
                elif result is not None:
                    kernel = replace(result, body=in_forks(result.body))
                    if stage == "program":
                        context.adopt(kernel)
        return kernel

    return apply_schedules


def _storage(step: str) -> Pass:
    def apply_storage_spaces(kernel: ir.Kernel, context: Context) -> ir.Kernel:
        for space in sorted(from_plugins(context, "tilecore_storage_spaces"), key=lambda each: each.scope):
            kernel = getattr(space, step)(kernel, context) if hasattr(space, step) else kernel
        return kernel

    return apply_storage_spaces


# Users give these names to `get_ir`, so a pass keeps its name here when its function is renamed.
PASSES: dict[str, Pass] = {
    "refuse_mistakes": refuse_mistakes,
    "drop_unlaunched_body": drop_unlaunched_body,
    "resolve_local_views": resolve_local_views,
    "roll_repeats": roll_repeats,
    "name_settled_variables": name_settled_variables,
    "name_assumed_elements": name_assumed_elements,
    "exits_to_branches": exits_to_branches,
    "recover_grid": recover_grid,
    "forward_stores": forward_stores,
    "flatten_gathers": flatten_gathers,
    "wrap_overflow": wrap_overflow,
    "find_teams": find_teams,
    "hoist_tallies": hoist_tallies,
    "check_tile_atomics": check_uniform_operands,
    "update_once": update_once,
    "name_lookups": name_lookups,
    "find_copy_loops": find_copy_loops,
    "add_stages": add_stages,
    "keep_tiles_in_registers": keep_tiles_in_registers,
    "share_loaded_operands": share_loaded_operands,
    "schedule_program": _schedules("program"),
    "split_result_loops": split_result_loops,
    "merge_tuples": merge_tuples,
    "stage_element_loads": stage_element_loads,
    "check_budgets": check_budgets,
    "name_loaded_operands": name_loaded_operands,
    "assign_fragments": assign_fragments,
    "place_fragments": place_fragments,
    "stage_updated_tiles": stage_loaded_tiles,
    "lay_out_memory": lay_out_memory,
    "prepare_storage": _storage("prepare"),
    "stage_tile_operations": stage_tile_operations,
    "stage_fragment_loads": stage_fragment_loads,
    "choose_evictions": choose_evictions,
    "seal_divergent_code": seal_divergent_code,
    "schedule_source": _schedules("source"),
    "plan_before_layouts": plan_before_layouts,
    "choose_products": choose_products,
    "resolve_fragment_views": resolve_fragment_views,
    "infer_layouts": infer_layouts,
    "place_storage": _storage("place"),
    "schedule_tiles": _schedules("tiles"),
    "stage_hand_rings": stage_hand_rings,
    "plan": plan_after_layouts,
    "rasterize_grid": rasterize_grid,
    "order_tiles": lower_tile_loops,
    "start_loads_early": start_loads_early,
    "defer_running_sums": defer_running_sums,
    "lower_tile_operations": lower_tile_operations,
    "order_loops": order_loops,
    "place_waits": place_waits,
    "pace_groups": pace_groups,
    "inline_lookups": inline_lookups,
    "load_fragments_ahead": load_registers_ahead,
    "schedule_blocks": _schedules("blocks"),
    "allocate_storage": _storage("allocate"),
    "plan_shared_memory": plan_shared_memory,
    "place_barriers": place_barriers,
    "allocate_barrier_ids": allocate_barrier_ids,
    "lower_signals": lower_signals,
    "hoist_guards": hoist_guards,
    "vectorize": vectorize,
    "promote_scalars": promote_scalars,
    "flatten_choices": flatten_choices,
    "speculate_exponentials": speculate_exponentials,
    "unroll_short_loops": unroll_short_loops,
    "select_among_registers": select_among_registers,
    "compute_addresses": compute_addresses,
    "guard_last_trips": guard_last_trips,
    "note_bank_conflicts": note_findings,
    "lower_forks": lower_forks,
    "free_the_registers": free_the_registers,
}
