"""Every request field that changes a reply. On every route, each is either honoured or refused by name.

The names are those of OpenAI, Anthropic, vLLM, SGLang, llama-server, Ollama and OpenRouter.
"""

import json
from collections.abc import Callable, Iterator, Set
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple

import pydantic

from minicpm_edge import InputError
from minicpm_edge.options import REQUEST
from minicpm_edge.server.refusal import RefusalError

Body = dict[str, Any]
NO_LIMIT = 2**31
_MAX_GBNF, _MAX_GBNF_RULES = 200_000, 2000
_ANY_SEED = (-1, 2**32 - 1)
_THINKING: dict[str, bool | None] = {
    **dict.fromkeys(["false", "none", "off", "no", "disabled", "disable", "0"], False),
    **dict.fromkeys(["true", "on", "yes", "enabled", "1", "minimal", "low", "medium", "high", "xhigh", "max"], True),
    **dict.fromkeys(["", "auto", "default", "adaptive"], None),
}


class Field(NamedTuple):
    kind: Any
    # Turns a field's value into options of the API, or into features of a dialect. It raises ValueError for a value
    # that we cannot honour.
    meaning: Callable[[Any], Body]


def _sets(name: str, kind: Any, convert: Callable[[Any], Any] = lambda value: value) -> Field:
    return Field(kind, lambda value: {name: convert(value)})


def _only(*neutral: Any) -> Field:
    """For a feature that this server lacks. It accepts only the values that switch the feature off, and empty ones."""

    def meaning(value: Any) -> Body:
        if value not in (*neutral, "", [], {}):
            raise ValueError("cannot be honoured by this server. Leave it out")
        return {}

    return Field(Any, meaning)


def _seed(seed: int) -> int | None:
    return None if seed in _ANY_SEED else seed % 2**64 if -(2**63) <= seed < 0 else seed


def _thinks(level: bool | str) -> bool | None:
    if (word := str(level).strip().lower()) not in _THINKING:
        raise ValueError("must be true, false, none, low, medium or high")
    return _THINKING[word]


def _biases(given: Body | list[list[Any]]) -> dict[Any, Any]:
    """llama-server sends biases as pairs, in which false bans a token."""
    pairs = given.items() if isinstance(given, dict) else given
    return {str(token): -100 if bias is False else bias for token, bias in pairs}


def _schema(given: Any) -> Any:
    try:
        return (json.loads(given) if given else None) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        raise ValueError("is not JSON. Give a JSON schema") from None


def _form(form: Body) -> Body:
    """OpenAI's and Anthropic's way of asking for JSON."""
    inner = form["json_schema"] if isinstance(form.get("json_schema"), dict) else form
    kind, schema = form.get("type", "json_schema" if inner.get("schema") else "text"), inner.get("schema")
    if kind in ("json_schema", "json_object") and isinstance(schema, dict | bool):
        return {"schema": schema}
    if kind in ("text", "json_object") and schema is None:
        return {"any_object": kind == "json_object"}
    raise ValueError("must have the type text, json_object, or json_schema with a schema")


def _grammar(text: str) -> str | None:
    """GBNF, or else Lark."""
    if "::=" not in text:
        return text or None
    if len(text) > _MAX_GBNF:
        raise ValueError(f"has {len(text):,} characters, and the limit is {_MAX_GBNF:,}. Simplify it")
    if text.count("::=") > _MAX_GBNF_RULES:
        raise ValueError(f"has more rules than the limit of {_MAX_GBNF_RULES:,}. Simplify it")
    from llguidance.gbnf_to_lark import gbnf_to_lark

    try:
        return gbnf_to_lark(text)
    except Exception as cause:  # The converter raises nothing narrower.
        raise ValueError(f"is not a GBNF grammar ({str(cause)[:200]}). Correct it") from None


_MAX_TOKENS = _sets("max_tokens", int, lambda count: NO_LIMIT if count in (-1, -2) else count)
_STOP = _sets("stop", str | list[str], lambda given: list(filter(None, [given] if isinstance(given, str) else given)))
_PENALTY, _SEED = _sets("repetition_penalty", float), _sets("seed", int, _seed)
_SCHEMA, _FORM = _sets("schema", Body | bool | str, _schema), Field(Body, _form)
_REGEX, _GRAMMAR = _sets("regex", str, lambda text: text or None), _sets("grammar", str, _grammar)
_CHOICES = _sets("choices", list[str])
_THINK = _sets("think", bool | str, _thinks)
_BUDGET = _sets("think_budget", int, lambda count: NO_LIMIT if count == -1 else count)
_COUNT = _sets("n", int, lambda count: None if count == 1 else count)
_TOP_LOGPROBS = _sets("logprobs", int, lambda count: count or None)
_OBJECTS = list[Body]

# A dotted name is a key inside an object.
FIELDS: dict[str, Field] = {
    # The prompt
    "messages": _sets("messages", _OBJECTS),
    "input": _sets("input", str | _OBJECTS),
    "prompt": _sets("prompt", str | list[str] | list[int] | list[list[int]]),
    **dict.fromkeys(["system", "instructions"], _sets("system", str | _OBJECTS, lambda given: given or None)),
    "continue_final_message": _sets("continues", bool, lambda on: on or None),
    "add_generation_prompt": _sets("opens_no_turn", bool, lambda on: None if on else True),
    "tools": _sets("tools", _OBJECTS, lambda tools: tools or None),
    "tool_choice": _sets("tool_choice", str | Body),
    "parallel_tool_calls": _sets("one_call", bool, lambda on: not on),
    # Sampling
    **{name: _sets(name, float) for name in ("temperature", "min_p", "presence_penalty", "frequency_penalty")},
    "top_p": _sets("top_p", float, lambda share: share or 1e-30),
    "top_k": _sets("top_k", int, lambda count: 0 if count == -1 else count),
    **dict.fromkeys(["repetition_penalty", "repeat_penalty"], _PENALTY),
    "repeat_last_n": _sets("repetition_window", int, lambda count: None if count == -1 else count),
    "logit_bias": _sets(
        "logit_bias", Body | list[Annotated[list[Any], pydantic.Field(min_length=2, max_length=2)]], _biases
    ),
    **dict.fromkeys(["seed", "random_seed", "sampling_seed"], _SEED),
    **dict.fromkeys(["n", "n_cmpl"], _COUNT),
    "best_of": _sets("best_of", int),
    **{name: _sets(name, str) for name in ("schedule", "acceptance", "prefix")},
    "show_schema": _sets("show_schema", bool),
    # Where the reply ends. If a request has several limits, the one that is last in this table wins.
    **dict.fromkeys(["n_predict", "num_predict", "max_new_tokens", "max_tokens"], _MAX_TOKENS),
    **dict.fromkeys(["max_output_tokens", "max_completion_tokens"], _MAX_TOKENS),
    **dict.fromkeys(["stop", "stop_sequences"], _STOP),
    # The form of the answer
    **dict.fromkeys(["response_format", "text.format", "output_format", "output_config.format"], _FORM),
    **dict.fromkeys(["schema", "json_schema", "guided_json", "structured_outputs.json"], _SCHEMA),
    "format": Field(Literal["", "json"] | Body, lambda v: {"schema": v} if isinstance(v, dict) else {"any_object": v}),
    "structured_outputs.json_object": _sets("any_object", bool),
    **dict.fromkeys(["regex", "guided_regex", "structured_outputs.regex"], _REGEX),
    **dict.fromkeys(["choices", "guided_choice", "structured_outputs.choice"], _CHOICES),
    **dict.fromkeys(["grammar", "ebnf", "guided_grammar", "structured_outputs.grammar"], _GRAMMAR),
    # Thinking. The field that is last in this table wins. Anthropic's `adaptive` means the server's default.
    "reasoning.max_tokens": Field(int, lambda count: {"think": count != 0} | _BUDGET.meaning(count)),
    **dict.fromkeys(["chat_template_kwargs.reasoning_effort", "reasoning.effort", "reasoning_effort"], _THINK),
    "thinking.type": _sets(
        "think", Literal["enabled", "disabled", "adaptive"], {"enabled": True, "disabled": False}.get
    ),
    **dict.fromkeys(["reasoning.enabled", "think", "thinking", "enable_thinking"], _THINK),
    **dict.fromkeys(["chat_template_kwargs.thinking", "chat_template_kwargs.enable_thinking"], _sets("think", bool)),
    **dict.fromkeys(["thinking.budget_tokens", "thinking_budget", "thinking_token_budget", "think_budget"], _BUDGET),
    **dict.fromkeys(["thinking_budget_tokens", "reasoning_budget", "reasoning_budget_tokens"], _BUDGET),
    **dict.fromkeys(["custom_params.thinking_budget", "chat_template_kwargs.thinking_budget"], _BUDGET),
    "reasoning.exclude": _sets("hides_reasoning", bool),
    "include_reasoning": _sets("hides_reasoning", bool, lambda on: not on),
    # What is returned beside the answer
    "logprobs": _sets("logprobs", bool | int, lambda given: 0 if given is True else None if given is False else given),
    **dict.fromkeys(["n_probs", "top_logprobs"], _TOP_LOGPROBS),
    "include": _sets("logprobs", list[str], lambda parts: 0 if "message.output_text.logprobs" in parts else None),
    "echo": _sets("echo", bool, lambda on: on or None),
    "truncation": _sets("truncate", Literal["auto", "disabled"], lambda how: how == "auto"),
    "truncate": _sets("truncate", bool),
    "model": _sets("model", str),
    "stream": _sets("stream", bool),
    "stream_options.include_usage": _sets("with_usage", bool),
    # What this server lacks
    **dict.fromkeys(["typical_p", "tfs_z", "length_penalty", "guidance_scale"], _only(1)),
    **dict.fromkeys(["top_n_sigma", "adaptive_target", "t_max_predict_ms"], _only(0, -1)),
    **dict.fromkeys(["do_sample", "separate_reasoning", "penalize_newline"], _only(True)),
    **dict.fromkeys(["verbosity", "text.verbosity"], _only("medium")),
    "min_keep": _only(0, 1),
    "modalities": _only(["text"]),
    "function_call": _only("none", "auto"),
    "reasoning_format": _only("auto", "deepseek", "parsed"),
    "web_search_options": Field(Any, lambda given: _only().meaning(True)),
    **dict.fromkeys(
        """top_a mirostat dry_multiplier xtc_probability dynatemp_range samplers n_indent no_repeat_ngram_size
        use_beam_search bad_words allowed_token_ids logits_processors custom_logit_processor repetition_detection
        watermark watermarking vllm_xargs min_tokens min_new_tokens ignore_eos stop_token_ids stop_regex no_stop_trim
        include_stop_str_in_output truncate_prompt_tokens structural_tag guided_whitespace_pattern grammar_lazy
        grammar_triggers structured_outputs.structural_tag structured_outputs.whitespace_pattern
        structured_outputs.disable_any_whitespace structured_outputs.disable_additional_properties
        reasoning_budget_message prompt_logprobs logprob_token_ids post_sampling_probs return_token_ids return_tokens
        return_tokens_as_token_ids return_hidden_states lora lora_path chat_template template raw documents suffix
        images input_ids prompt_embeds context session_params previous_response_id previous_input_messages conversation
        thread background container mcp_servers plugins preset audio functions""".split(),  # noqa: SIM905
        _only(0),
    ),
}
# These fields are known to change nothing here, so the log does not name them.
_IDLE = """user metadata store service_tier safety_identifier prompt_cache_key prompt_cache_retention cache_control
    client_metadata context_management prediction keep_alive thinking.display reasoning.summary
    output_config.effort stream_options.include_obfuscation shift num_ctx num_keep num_batch num_gpu main_gpu
    num_thread numa low_vram f16_kv use_mmap use_mlock""".split()  # noqa: SIM905
_GROUPS = {name.partition(".")[0] for name in FIELDS if "." in name}
# The keys inside these objects mean the same as they would at the top level.
_WRAPPERS = ("options", "extra_body", "sampling_params")
_LAST_WINS = ("max_tokens", "think", "think_budget", "logprobs", "any_object")


@cache
def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(kind, config=pydantic.ConfigDict(strict=True))


def checked(name: str, kind: Any, value: Any) -> Any:
    try:
        _adapter(kind).validate_python(value)
    except pydantic.ValidationError as error:
        wanted = dict.fromkeys(found["msg"].removeprefix("Input should be ") for found in error.errors()[:4])
        raise RefusalError(f"{name}, or a part of it, must be {' or '.join(wanted)}.", param=name) from None
    return value


def _flattened(body: Body) -> Iterator[tuple[str, Any]]:
    for name, value in body.items():
        if value is not None and name in _WRAPPERS:
            yield from _flattened(checked(name, Body, value))
        elif value is not None and name in _GROUPS and (isinstance(value, dict) or name not in FIELDS):
            yield from ((f"{name}.{key}", v) for key, v in checked(name, Body, value).items() if v is not None)
        elif value is not None:
            yield name, value


def _meaning(name: str, value: Any) -> Body:
    field = FIELDS[name]
    try:
        meant = {key: v for key, v in field.meaning(checked(name, field.kind, value)).items() if v is not None}
        for key in (meant.keys() & REQUEST.keys()) - {"tool_choice"}:
            REQUEST[key].rule.check(name, meant[key])
    except ValueError as why:
        raise RefusalError(f"{name} {why}.", param=name) from None
    except InputError as error:
        raise RefusalError(str(error), param=name) from None
    return meant


def read_fields(body: Body, lacking: Set[str], route: str) -> tuple[Body, list[str]]:
    """What a request asks for, and the names that mean nothing here. `lacking` is what its route cannot do."""
    given, asked, names = dict(_flattened(body)), Body(), dict[str, str]()
    for name in filter(given.__contains__, FIELDS):
        for key, value in _meaning(name, given[name]).items():
            if key in lacking and value is not False:
                raise RefusalError(f"{name} cannot be honoured on {route}. Leave it out.", param=name)
            if asked.get(key, value) != value and key not in _LAST_WINS:
                raise RefusalError(f"{names[key]} and {name} disagree. Give only one of them.", param=name)
            asked[key], names[key] = value, name
    for key, is_idle in (
        ("opens_no_turn", "continues" in asked),
        ("best_of", asked.get("best_of", 1) <= asked.get("n", 1)),
    ):
        if key in asked and not is_idle:
            raise RefusalError(f"{names[key]} cannot be honoured by this server. Leave it out.", param=names[key])
    if asked.get("any_object"):
        asked.setdefault("schema", {"type": "object"})
    return asked, [name for name in given if name not in FIELDS and name not in _IDLE]
