"""The ready rewards, and how any reward function is found and called."""

import asyncio
import functools
import time

import numpy as np
import pytest
import torch

from lm_modules.batch import Prompt
from lm_modules.errors import UserError
from lm_modules.objectives.reward_functions import Logged, RewardError, TrainerState, reward_functions
from lm_modules.objectives.sampling import Completion
from tests.data.templates import require_trl


def completions_of(texts, chat=False, **fields):
    """One for each text, each of another record."""
    found = []
    for index, text in enumerate(texts):
        content = [{"role": "user", "content": f"q{index}"}] if chat else f"q{index}"
        own = {name: values[index] for name, values in fields.items()}
        found.append(Completion(Prompt([1], content, own, f"file, line {index + 1}", ""), [2] * len(text), text, False))
    return found


def score(setting, texts, chat=False, time_limit=None, logged=None, **fields):
    [function] = reward_functions([setting])
    return function(completions_of(texts, chat, **fields), TrainerState(7), logged or Logged(), time_limit)


@pytest.mark.parametrize(
    ("text", "answer", "reward"),
    [
        (" 42\n", "42", 1),
        ("42", 42.0, 1),
        ("42", "42.0", 1),
        ("42.", "42", 0),
        ("4", "04", 0),
        ("Jos\u00e9", "Jose\u0301", 1),
        ("<think>41</think>\n42", 42, 1),
        ("<answer>1</answer> or <answer> 42 </answer>", "42", 1),
        (r"so \boxed{\frac{1}{2}}.", r"\frac{1}{2}", 1),
        (r"\boxed{7}", r"It is \boxed{7}.", 1),
        ("72", "48 + 24 = 72\n#### 72", 1),
        ("Paris", ["paris", "Paris"], 1),
        ("yes", [{"role": "user", "content": "?"}, {"role": "assistant", "content": "yes"}], 1),
        ("0", 0, 1),
        ("42", None, None),
        ("", " ", None),
    ],
)
def test_exact_answer(text, answer, reward):
    assert (
        score("exact_answer", [text], answer=[answer])
        == score("exact_answer", [text], True, Solution=[answer])
        == [reward]
    )


def test_exact_answer_takes_a_field_and_a_pattern():
    setting = {"exact_answer": {"field": "total", "pattern": r"(\d+) apples"}}
    assert score(setting, ["3 apples, then 5 apples", "5", "5 apples or 3 apples"], total=[5] * 3, answer=[3] * 3) == [
        1,
        0,
        0,
    ]
    with pytest.raises(RewardError, match="the records have no answer among their fields, 'total'"):
        score("exact_answer", ["5"], total=[5])


def test_a_pattern_must_match_all_and_has_a_time_limit():
    assert score({"pattern": "<think>.*</think>.+"}, [" <think>a\nb</think>c\n", "x<think></think>c"]) == [1, 0]
    with pytest.warns(UserWarning, match="ran out of time"):
        assert score({"pattern": {"pattern": "(a|aa)+", "time_limit": 0.05}}, ["a" * 200 + "b", "aa"]) == [0, 1]


@pytest.mark.slow
def test_math_equates_forms_and_outlives_a_grader_that_hangs():
    texts = [r"so $\frac{1}{2}$", r"\boxed{\sqrt{2}}", "It is 3.", r"\boxed{9^{9^{9^{9}}}}", "I make it 1,000", "1"]
    answers = [0.5, r"\sqrt{2}", 4, 5, "a lot\n#### 1000", None]
    with pytest.warns(UserWarning, match="ran out of time"):
        assert score({"math": {"time_limit": 3}}, texts, True, answer=answers) == [1, 1, 0, 0, 1, None]


@pytest.mark.slow
def test_trls_own_functions_work_unchanged():
    require_trl()
    texts = [r"<think>a</think> \boxed{\frac{1}{3}}", r"\boxed{2}"]
    assert score("trl.rewards.think_format_reward", texts, True) == [1, 0]
    assert score("trl.rewards.accuracy_reward", texts, True, solution=[r"$\frac{1}{3}$"] * 2) == [1, 0]
    penalty = {"trl.rewards.get_soft_overlong_punishment": {"max_completion_len": 20, "soft_punish_cache": 5}}
    assert score(penalty, texts) == [-1, 0]


def test_a_function_gets_trls_arguments_and_every_field():
    seen, logged = {}, Logged()

    def function(log_extra, log_metric, **arguments):
        seen.update(arguments)
        log_extra("note", ["x"]), log_metric("calls", 1)
        return np.array([True])

    assert score(function, ["ab"], True, logged=logged, level=[{"a": [1]}]) == [1.0]
    assert seen.pop("trainer_state").global_step == 7 and (logged.extra, logged.metrics) == (
        {"note": ["x"]},
        {"calls": [1]},
    )
    assert seen == {
        "prompts": [[{"role": "user", "content": "q0"}]],
        "completions": [[{"role": "assistant", "content": "ab"}]],
        "completion_ids": [[2, 2]],
        "level": [{"a": [1]}],
    }


def test_a_function_may_be_async_and_take_only_what_it_needs():
    async def length(completions):
        await asyncio.sleep(0)
        return torch.tensor([len(text) for text in completions])

    assert score(length, ["a", "bcd"], level=[1, 2]) == [1, 3]


def test_names_are_distinct_and_a_users_file_is_found_in_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "own_rewards.py").write_text("def short(completions, **_):\n    return [0] * len(completions)\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")  # The path is put back afterwards.
    settings = ["own_rewards.short", {"pattern": "a"}, {"pattern": "b"}, functools.partial(score), lambda: 0]
    assert [each.name for each in reward_functions(settings)] == ["short", "pattern", "pattern_2", "score", "lambda"]


def divides(level, **_):
    return [1 / each for each in level]


def sleeps(**_):
    try:
        time.sleep(60)
    except Exception:
        return [0] * 3


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (divides, r'line 2 \("q1"\): the reward divides raised ZeroDivisionError: .*test_rewards.py, line'),
        (lambda **_: [1, 2, float("nan")], r'line 3 \("q2"\): the reward lambda returned NaN for the completion "c"'),
        (lambda **_: [1, float("inf"), 1], "line 2 .* returned Infinity"),
        (lambda **_: ["1", 2, 3], 'line 1 .* returned "1"'),
        (lambda **_: [1, 2], "line 1 .*, with 2 more records: the reward lambda returned 2 rewards for 3 completions"),
        (lambda **_: 1.0, "returned 1.0 for 3 completions"),
        (lambda answer: answer, "missing 1 required positional argument: 'answer'"),
        (sleeps, "the reward sleeps ran for over 0.2 s"),
    ],
)
def test_a_fault_names_the_function_and_the_record(function, message):
    with pytest.raises(RewardError, match=message):
        score(function, ["a", "b", "c"], time_limit=0.2 if function is sleeps else None, level=[1, 0, 1])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("exact", "The reward exact cannot be imported"),
        ("math.pi", "A reward is a function"),
        (torch.nn.Linear(1, 1), "Call a reward model from a function"),
        ("pattern", "The reward pattern does not take these arguments"),
        ({"pattern": "("}, "is no regular expression"),
        ({"exact_answer": {"feild": "a"}}, "feild"),
        ({"exact_answer": {"time_limit": 0}}, "time_limit must be"),
    ],
)
def test_a_bad_reward_is_refused_before_the_run(setting, message):
    with pytest.raises(UserError, match=message):
        reward_functions([setting])


def test_a_field_may_not_hide_an_argument():
    with pytest.raises(RewardError, match="the field 'completions' has the name of an argument"):
        score(divides, ["a"], completions=[1], level=[1])
