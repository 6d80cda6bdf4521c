"""What must hold between any two engines of one model."""

from engines import LOADED


def check_handoff(oracle, source, destination, prompt):
    oracle.check(prompt, destination.generate(prompt, 3, params=source.prefill(prompt)))
    sent, received = source.counter_deltas(), destination.counter_deltas()
    assert sent["kvferry_failures send"] == received["kvferry_failures receive"] == 0
    assert received[LOADED] > 0
    assert received["prefix_cache_hits"] + received[LOADED] == len(prompt) - 1


def check_cache_sharing(oracle, one, other, tokens, lengths=(270, 350)):
    """Checks transfers and a shared store in both directions, for two turns of `lengths`."""
    for seed, (source, destination) in enumerate([(one, other), (other, one)]):
        prompt = tokens(lengths[0], seed)
        check_handoff(oracle, source, destination, prompt)

        destination.reset_prefix_cache()
        oracle.check(prompt, destination.generate(prompt, 3))
        counted = destination.counter_deltas()
        assert (counted[LOADED], counted["kvferry_failures restore"]) == (256, 0)

        # Decode now has a part of the next turn.
        kept = prompt[:260]
        check_handoff(oracle, source, destination, kept + tokens(lengths[1] - len(kept), seed + 2))
