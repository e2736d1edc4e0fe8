from itertools import accumulate, cycle, islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenizer_train import Phase, Target, get_phase, parse_phases, parse_training_config_from_phases
from tokenizer_train.phases.plan import Plan
from trainkeel.errors import UserError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
TOKENIZER = {"DO_L1", "DO_L2", "DO_LPIPS", "DO_GAN_G"}
GAN = {"DO_GAN_G", "DO_GAN_D"}

# A description is [(steps, [(flags, repeats), ...]), ...].
flag_lists = st.lists(st.sampled_from(Target._fields), min_size=1, max_size=4)
cycles = st.lists(st.tuples(flag_lists, st.integers(1, 4)), min_size=1, max_size=3)
descriptions = st.lists(st.tuples(st.integers(1, 15), cycles), min_size=1, max_size=3)


def written(description, space=" "):
    return space.join(
        f"{steps}:{','.join('-'.join(flags) for flags, _ in entries)}:{','.join(str(n) for _, n in entries)}"
        for steps, entries in description
    )


def target_of(flags):
    return Target(*(name in flags for name in Target._fields))


def spelt_out(description, gan_start):
    """Every step's (phase, entry, target, position), by walking through the cycles."""
    steps = []
    for phase, (length, entries) in enumerate(description):
        one_cycle = [(entry, set(flags)) for entry, (flags, repeats) in enumerate(entries) for _ in range(repeats)]
        for position, (entry, flags) in islice(cycle(enumerate(one_cycle)), length):
            on = flags | {"DO_AE"} if flags & TOKENIZER else flags - {"DO_AE"}
            steps.append((phase, entry, target_of(on - GAN if len(steps) < gan_start else on), position))
    return steps


@seeded
@given(descriptions, st.text(" \t\n", min_size=1, max_size=3))
def test_the_parser_reads_what_was_written(description, space):
    expected = [
        Phase(steps, [target_of(f) for f, _ in entries], [n for _, n in entries]) for steps, entries in description
    ]
    assert parse_phases(space + written(description, space) + space) == expected


@seeded
@given(descriptions, st.integers(0, 200), st.integers(0, 3), st.text(":,- 019²_+.x\0", max_size=3))
def test_damaged_text_is_refused_in_one_line_or_gives_sound_phases(description, start, cut, inserted):
    text = written(description)
    start %= len(text)
    try:
        phases = parse_phases(text[:start] + inserted + text[start + cut :])
    except UserError as error:
        assert str(error).startswith("phases: ") and "\n" not in str(error)
        return
    for steps, targets, repeats in phases:
        assert len(targets) == len(repeats) and min(steps, *repeats) >= 1 and all(map(any, targets))


def test_a_misspelt_flag_gets_a_suggestion():
    with pytest.raises(ValueError, match="did you mean DO_LPIPS"):
        parse_phases("5:do_lpips:1")


@seeded
@given(descriptions)
def test_what_the_phases_need(description):
    used = {flag for _, entries in description for flags, _ in entries for flag in flags}
    groups = TOKENIZER, {"DO_PRIOR_AR", "DO_PRIOR_ENC"}, {"DO_LPIPS"}, GAN, {"DO_PRIOR_ENC"}
    assert parse_training_config_from_phases(parse_phases(written(description))) == tuple(
        bool(used & g) for g in groups
    )


@seeded
@given(descriptions, st.integers(0, 30))
def test_get_phase_against_a_walk(description, gan_start):
    phases, ends = parse_phases(written(description)), list(accumulate(steps for steps, _ in description))
    assert [get_phase(step, phases, ends, gan_start) for step in range(ends[-1])] == spelt_out(description, gan_start)
    for outside in -1, ends[-1]:
        with pytest.raises(ValueError, match="outside"):
            get_phase(outside, phases, ends)


@seeded
@given(descriptions, st.integers(1, 50), st.integers(0, 60), st.sampled_from(Target._fields))
def test_a_stretched_plan_against_a_walk(description, steps, gan_start, flag):
    plan = Plan(parse_phases(written(description)), steps, gan_start)
    lengths = [end - start for start, end in zip([0, *plan.ends], plan.ends, strict=False)]
    total = sum(length for length, _ in description)
    assert sum(lengths) == steps
    assert all(abs(new - old * steps / total) < 1 for new, (old, _) in zip(lengths, description, strict=True))

    stretched = [(length, entries) for length, (_, entries) in zip(lengths, description, strict=True)]
    walk = [(entry, target) for _, entry, target, _ in spelt_out(stretched, gan_start)]
    assert [plan.at(step) for step in range(1, steps + 1)] == walk
    for chosen in lambda entry, _: entry == 0, lambda _, target: getattr(target, flag):
        expected = list(accumulate((chosen(*step) for step in walk), initial=0))
        assert [plan.count(chosen, step) for step in range(steps + 1)] == expected
