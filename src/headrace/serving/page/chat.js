// The chat box. What the model writes only ever becomes a text node.

const conversation = [];
let answering = null; // the AbortController of the answer under way

function addTurn(role, speaker) {
  const turn = fromTemplate("turn");
  turn.className = role;
  turn.querySelector("h3").textContent = speaker;
  return byId("turns").appendChild(turn);
}

// Follows the end of the conversation, unless the reader has scrolled away from it.
function keepingUp(change) {
  const turns = byId("turns");
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  change();
  if (atEnd) turns.scrollTop = turns.scrollHeight;
}

// Writes the answer into `turn`, and returns a line about it.
async function streamAnswer(turn, model, messages, signal) {
  const body = { model, messages, stream: true, stream_options: { include_usage: true } };
  const asked = performance.now() / 1000;
  let first, tokens, ending;
  for await (const { choices, usage } of events(await call("v1/chat/completions", { body, signal }))) {
    tokens = usage?.completion_tokens ?? tokens;
    ending = choices[0]?.finish_reason ?? ending;
    const delta = choices[0]?.delta ?? {};
    const reasoning = delta.reasoning ?? delta.reasoning_content;
    if (!reasoning && !delta.content) continue;
    first ??= performance.now() / 1000;
    keepingUp(() => {
      if (delta.content) turn.querySelector(".text").append(delta.content);
      if (reasoning) turn.querySelector(".reasoning").append(reasoning);
      if (reasoning) turn.querySelector("details").hidden = false;
    });
  }
  const notes = [tokens === 1 ? "1 token" : `${tokens} tokens`];
  if (first) notes.push(`first in ${duration(first - asked)}`);
  if (first && tokens > 1) notes.push(perSecond((tokens - 1) / Math.max(0.001, performance.now() / 1000 - first)));
  if (ending === "length") notes.push("cut off at the length limit");
  return notes.join(" · ");
}

async function ask(content) {
  const model = byId("model").value;
  const question = { role: "user", content };
  addTurn("user", "You").querySelector(".text").textContent = content;
  const turn = addTurn("assistant", model);
  const footer = turn.querySelector("footer");
  byId("turns").scrollTop = byId("turns").scrollHeight;
  turn.ariaBusy = "true"; // so that a screen reader waits for the whole
  byId("send").textContent = "Stop";
  answering = new AbortController();
  let note;
  try {
    note = await streamAnswer(turn, model, [...conversation, question], answering.signal);
  } catch (error) {
    note = answering.signal.aborted ? "Stopped" : error.message;
    footer.classList.toggle("fault", !answering.signal.aborted);
  }
  keepingUp(() => footer.append(note));
  const answer = turn.querySelector(".text").textContent;
  // A question with no answer is left out, since many templates want the roles to alternate.
  if (answer && turn.isConnected) conversation.push(question, { role: "assistant", content: answer });
  turn.ariaBusy = "false";
  byId("send").textContent = "Send";
  answering = null;
}

function clearChat() {
  answering?.abort();
  conversation.length = 0;
  byId("turns").replaceChildren();
  byId("message").focus();
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = byId("message").value;
  if (answering) {
    answering.abort();
  } else if (content.trim()) {
    byId("message").value = "";
    ask(content);
  }
  byId("message").focus();
});
byId("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!answering) byId("composer").requestSubmit();
});
byId("clear").addEventListener("click", clearChat);
addEventListener("keydown", (event) => event.key === "Escape" && answering?.abort());
