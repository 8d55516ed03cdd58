import pytest
import routers
import torch
from routers import EXPERT_PARAMS, EXPERTS, PICKED, WIDTH
from scan_models import ATTENTION, causal_lm

import dryfit

SPARSE = ("top_k", "grouped", "by_sorting", "one_spare", "slot_by_slot", "best_twice", "sampled", "hashed")


def idle_parameters(model, tokens):
    profile = dryfit.profile(model, args=(torch.ones(1, tokens, WIDTH),))
    return profile.params - profile.active_params


@pytest.mark.parametrize("tokens", [1, EXPERTS])
@pytest.mark.parametrize("route", SPARSE)
def test_a_token_uses_the_shared_experts_and_those_picked_for_it(route, tokens):
    assert idle_parameters(routers.Mixture(getattr(routers, route)), tokens) == (EXPERTS - PICKED) * EXPERT_PARAMS


@pytest.mark.parametrize("tokens", [EXPERTS, 20])
def test_experts_that_choose_their_tokens(tokens):
    assert idle_parameters(routers.Mixture(routers.expert_choice), tokens) == (EXPERTS - PICKED) * EXPERT_PARAMS


@pytest.mark.parametrize("route", [routers.dense_with_gates, routers.token_by_token])
def test_experts_that_are_sent_no_batch_of_rows(route):
    model = routers.Mixture(route)
    model.shared = model.shared[:3]
    assert idle_parameters(model, 5) == (EXPERTS - PICKED) * EXPERT_PARAMS


def test_experts_that_compute_nothing_take_their_share_of_the_picks():
    model = routers.Mixture(routers.top_k, options=2 * EXPERTS)
    assert idle_parameters(model, 3) == (EXPERTS - PICKED / 2) * EXPERT_PARAMS


@pytest.mark.parametrize("is_dense", [False, True])
def test_stacked_experts_have_their_biases_and_not_their_router(is_dense):
    assert idle_parameters(routers.Stacked(is_dense), EXPERTS) == (EXPERTS - PICKED) * (WIDTH * WIDTH + WIDTH)


def test_layers_after_a_choice_are_no_experts():
    assert idle_parameters(routers.PrunedLayers(), EXPERTS) == 0


@pytest.mark.parametrize("groups", [1, 4])
def test_a_router_that_first_ranks_groups(config_file, groups):
    experts = {"n_routed_experts": 16, "num_experts_per_tok": 4, "n_group": groups, "topk_group": 1}
    settings = causal_lm("glm4_moe", "Glm4Moe", ATTENTION | experts, moe_intermediate_size=16)
    profile = dryfit.profile(config_file(settings), seq=16)
    assert profile.params - profile.active_params == (16 - 4) * 3 * 64 * 16  # the first of the two layers is dense
