"""What vLLM, SGLang, llama-server and OpenRouter take in a request to generate, and this server does not."""

from tokenway.gateway.dialects.shared.unsupported import LEAVE_OUT, Adjusted, Refused

_USE_A_CONSTRAINT = "use `response_format`, `guided_regex` or `guided_choice`"
_NAME_THE_ADAPTER = "name the adapter's model in `model`"

# In chat, completions and Responses.
REFUSED_EVERYWHERE: Refused = {
    # Samplers.
    "typical_p": (1, LEAVE_OUT),
    "tfs_z": (1, LEAVE_OUT),
    "top_a": (0, LEAVE_OUT),
    "top_n_sigma": ((-1, 0), LEAVE_OUT),
    "mirostat": (0, LEAVE_OUT),
    "mirostat_mode": (0, LEAVE_OUT),
    "dynatemp_range": (0, LEAVE_OUT),
    "dry_multiplier": (0, "use `repetition_penalty`"),
    "xtc_probability": (0, LEAVE_OUT),
    "use_beam_search": (False, LEAVE_OUT),
    "length_penalty": (1, LEAVE_OUT),
    "bad_words": ([], "use `logit_bias`"),
    "allowed_token_ids": (None, "use `logit_bias` or `guided_choice`"),
    "logit_bias_type": ("input_ids", "give `logit_bias` by token id"),
    "custom_logit_processor": (None, LEAVE_OUT),
    "watermark": (False, LEAVE_OUT),
    "watermarking": (False, LEAVE_OUT),
    # Constraints and endings.
    "grammar": ("", _USE_A_CONSTRAINT),
    "guided_grammar": ("", _USE_A_CONSTRAINT),
    "ebnf": ("", _USE_A_CONSTRAINT),
    "json_schema": (None, "use `response_format`"),
    "stop_regex": ([], "use `stop`"),
    "repetition_detection": (None, "set a limit of tokens"),
    "n_indent": (0, LEAVE_OUT),
    "t_max_predict_ms": ((-1, 0), "set a limit of tokens"),
    # The prompt and the weights.
    "truncation_side": ("left", "`truncate_prompt_tokens` keeps the end of the prompt"),
    "context_length_exceeded_behavior": ("error", "shorten the prompt; /tokenize counts it"),
    "input_ids": (None, "give ids as the `prompt` of /v1/completions"),
    "session_params": (None, "send the whole conversation"),
    "extra_key": (None, "use `cache_salt`"),
    "lora": ([], _NAME_THE_ADAPTER),
    "lora_path": (None, _NAME_THE_ADAPTER),
    "vllm_xargs": ({}, LEAVE_OUT),
    "custom_params": ({}, LEAVE_OUT),
    "kv_transfer_params": (None, LEAVE_OUT),
    "ec_transfer_params": (None, LEAVE_OUT),
    # More in the reply.
    "logprob_token_ids": ([], "use /v1/likelihoods"),
    "n_probs": (0, "use `logprobs`"),
    "post_sampling_probs": (False, "use `logprobs_mode`"),
    "sampling_logprobs_mode": (None, "use `logprobs_mode`"),
    "n_cmpl": (1, "use `n`"),
    "return_tokens": (False, "use `return_token_ids`"),
    "return_prompt_token_ids": (False, "use `return_token_ids`"),
    "return_input_ids_in_sglext": (False, "use `return_token_ids`"),
    "return_output_ids_in_sglext": (False, "use `return_token_ids`"),
    "return_prompt_text": (False, "use `echo`"),
    "return_weight_versions": (False, "set `rollouts` on the model"),
    "return_token_offsets": (False, LEAVE_OUT),
    "return_hidden_states": (False, LEAVE_OUT),
    "return_routed_experts": (False, LEAVE_OUT),
    "return_sampling_mask": (False, LEAVE_OUT),
    "return_meta_info": (False, LEAVE_OUT),
    "return_mm_kwargs": (False, LEAVE_OUT),
    "return_flat_raw_output_top_logprobs": (False, "use `top_logprobs`"),
    "moderation": (None, LEAVE_OUT),
}

ADJUSTED_EVERYWHERE: Adjusted = {
    "repeat_last_n": (-1, "sampling"),
    "min_keep": (0, "sampling"),
    "samplers": (None, "sampling"),
    "n_keep": (0, "context"),
    "transforms": ([], "context"),
    "mm_processor_kwargs": ({}, "media"),
    "media_io_kwargs": ({}, "media"),
    "images_config": ({}, "media"),
    "video_config": ({}, "media"),
    "max_dynamic_patch": (None, "media"),
    "min_dynamic_patch": (None, "media"),
    "plugins": ([], "hosted_tool"),
    "models": ([], "routing"),
    "provider": ({}, "routing"),
    "route": (None, "routing"),
}
