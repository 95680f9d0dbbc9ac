// Prints the text or the error that the stream helper of OpenAI's Node SDK gives for one input.
const { OpenAI } = require("openai");

const [baseURL, input] = process.argv.slice(2);
new OpenAI({ baseURL, apiKey: "none", maxRetries: 0 }).responses
  .stream({ model: "m", input })
  .finalResponse()
  .then(
    (response) => console.log(response.output_text),
    (error) => console.log(`${error.constructor.name}: ${error.message}`),
  );
