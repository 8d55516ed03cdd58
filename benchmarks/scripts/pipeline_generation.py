"""Generates text with a pipeline, then streams more, and classifies it with a second model.

Options: --gpu l4
"""

from threading import Thread

from transformers import TextIteratorStreamer, pipeline

writer = pipeline("text-generation", "openai-community/gpt2", device=0, dtype="float16")
(story,) = writer("Once upon a time", max_new_tokens=500, do_sample=True, top_p=0.9, repetition_penalty=1.1)
print(story["generated_text"][:80])

streamer = TextIteratorStreamer(writer.tokenizer)
prompt = writer.tokenizer("And then", return_tensors="pt").to("cuda")
Thread(target=writer.model.generate, kwargs={**prompt, "streamer": streamer, "max_new_tokens": 20}).start()
print("".join(streamer))

judge = pipeline("sentiment-analysis", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
print(judge([story["generated_text"][:200], "dull"]))
