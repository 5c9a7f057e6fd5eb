"""The control for the sums in docs/results.md: the untrained model, when we begin its reply with "27 + 43 =".

python examples/sums_data.py runs/sums-data
python bench/restated.py runs/sums-data
"""

import re
import sys

import datasets
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

if __name__ == "__main__":
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    net = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    table = datasets.Dataset.from_parquet(f"{sys.argv[1]}/test.parquet")

    prompts = []
    for question in table["question"]:
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
        asked = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        prompts.append(asked + question.split(": ")[-1])
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    outputs = net.generate(**inputs, do_sample=False, max_new_tokens=6)
    replies = tokenizer.batch_decode(outputs[:, inputs.input_ids.shape[1] :])

    numbers = [re.findall(r"-?\d+", reply) for reply in replies]
    right = [found[:1] == [answer] for found, answer in zip(numbers, table["answer"], strict=True)]
    print(f"{sum(right) / len(right):.1%} of {len(right)}")
