"""Chat templates."""

CHATML = (
    "{% if messages[0].role != 'system' %}"
    "{% set messages = [{'role': 'system', 'content': 'You are a helpful assistant.'}]"
    " + messages %}"
    "{% endif %}"
    "{% for turn in messages %}"
    "{{ '<|im_start|>' ~ turn.role ~ '\\n' }}"
    "{% for part in ([{'type': 'text', 'text': turn.content}] if turn.content is string"
    " else turn.content) %}"
    "{{ part.text if part.type == 'text'"
    " else '<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>' }}"
    "{% endfor %}"
    "{{ '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt else '' }}"
)
