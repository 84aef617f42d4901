from tokenway.backends import Sampling
from tokenway.gateway.core.generating.sampling import seeded, settle
from tokenway.gateway.schema import Request, SamplingChoices


def settled(defaults, **chosen):
    return settle(Request(model="m", input=["a"], sampling=SamplingChoices(**chosen)), SamplingChoices(**defaults))


def test_the_request_comes_before_the_models_defaults_and_those_before_no_effect():
    assert settled({"temperature": 0.6, "top_k": 20}, temperature=0) == Sampling(temperature=0, top_k=20)


def test_other_servers_spellings_reach_engines_in_one_form():
    assert settled({"top_k": 20}, top_k=-1) == Sampling()
    assert settled({}, top_p=0) == Sampling(top_k=1)


def test_no_two_choices_of_neighbouring_seeds_share_a_seed():
    seeds = {seeded(Sampling(), seed, choice).seed for seed in range(-20, 20) for choice in range(20)}
    assert len(seeds) == 800
    assert all(0 <= seed < 2**63 for seed in seeds)
