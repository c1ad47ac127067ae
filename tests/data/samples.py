"""One record in each layout, by the layout's name."""


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def rated(*completions, chosen=None, human=None):
    return {
        "completions": [{"text": text, "rating": rating} for text, rating in completions],
        "chosen_completion": chosen,
        "human_completion": human and {"text": human, "rating": None},
    }


SAMPLES = {
    "alpaca": {
        "instruction": "Q",
        "input": "I",
        "system": "S",
        "history": [["H", "h"]],
        "chosen": "a",
        "rejected": "b",
    },
    "arena": {
        "conversation_a": [user("Q"), assistant("b")],
        "conversation_b": [user("Q"), assistant("a")],
        "winner": "model_b",
    },
    "document": {
        "question": "Q",
        "short_answers": ["a", "A"],
        "long_answer": "long",
        "document": ["one", "two"],
        "score": [2.0, 1.0],
    },
    "helpsteer": {"prompt": "Q ", "response": "a", "helpfulness": 3, "verbosity": 0},
    "helpsteer_pairs": {
        "context": [user("Q")],
        "response1": "b",
        "response2": "a",
        "overall_preference": 2,
    },
    "labelled_responses": {"prompt": "Q ", "responses": ["a", "b"], "labels": [True, False]},
    "llmbar": {"input": "Q", "output_1": "b", "output_2": "a", "label": 2},
    "math_shepherd": {
        "input": "Q Step 1: a ки\nStep 2: 1- ки",
        "label": "Q Step 1: a +\nStep 2: 1- -",
    },
    "named_pairs": {
        "chosen_messages": [user("Q"), assistant("a")],
        "rejected_messages": [user("Q"), assistant("b")],
    },
    "nemo": {
        "context": [user("Q")],
        "completions": [
            {"rank": 1, "completion": [assistant("b")]},
            {"rank": 0, "completion": [assistant("a")]},
        ],
    },
    "openr": {
        "question": "Q",
        "reasoning_steps": [
            {"solution_prefix": "Q\n\na", "mc_value": 0.5},
            {"solution_prefix": "Q\n\na\n\nb", "mc_value": 0},
        ],
    },
    "openr_flat": {"question": "Q", "partial_answer": "a", "mc_score": 0.25},
    "next_steps": {"prompt": "Q", "steps": ["a"], "responses": ["b", "c"]},
    "ovm": {
        "question": "Q",
        "outputs": [
            {"response": "a\nb", "label": True, "step_labels": [True, False]},
            {"response": "c", "label": "[invalid]"},
        ],
    },
    "ovm_flat": {"question": "Q", "candidate": "a", "label": "True"},
    "pairs": {"prompt": [user("Q")], "chosen": [assistant("a")], "rejected": [assistant("b")]},
    "prm800k": {
        "question": {"problem": "Q"},
        "label": {
            "steps": [
                rated(("x", -1), ("a", 0), ("unrated", None), chosen=1),
                rated(("y", -1), human="b"),
                rated(("c", -1), ("z", 1)),
            ]
        },
    },
    "processbench": {"problem": "Q", "steps": ["a", "b", "c"], "label": 1},
    "ranking": {"prompt": "Q ", "responses": ["c", "a", "b"], "scores": [1, 5, 5]},
    "responses": {"prompt": "Q ", "responses": ["a", "b"]},
    "rewardbench": {"prompt": "Q", "chosen": ["a"], "rejected": ["b", "c"], "subset": "Math"},
    "rm_bench": {"prompt": "Q", "chosen": [*"abc"], "rejected": [*"def"], "domain": "chat"},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "Q"}],
        "chosen": {"from": "gpt", "value": "a"},
        "rejected": {"from": "gpt", "value": "b"},
    },
    "stepwise": {"prompt": "Q", "completions": ["a", "b"], "labels": [True, 0.25]},
    "swift": {"messages": [user("Q"), assistant("a")], "rejected_response": "b"},
    "text": {"messages": [user("Q"), assistant("a")]},
    "ultrafeedback": {
        "instruction": "Q",
        "completions": [
            {"response": "b", "fine-grained_score": 2.5, "overall_score": 10},
            {"response": "a", "fine-grained_score": 4.0, "overall_score": 7},
        ],
    },
    "trajectory": {"traj": [user("Q"), assistant("a"), user("Bye")], "reward": 1, "task_id": 0},
    "turns": {"messages": [user("Q"), assistant("a")], "turn_labels": [1]},
    "unfinished": {"prompt": "Q", "unfinished": ["\na\n", "b"]},
    "value": {"prompt_answer": "Problem: Q\nSolution:\nStep 1: a\n", "label": 0.5},
}
UNLABELLED = ("next_steps", "unfinished")  # These can only be scored.
