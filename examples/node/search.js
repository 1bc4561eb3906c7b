// Calls Search from the .proto alone. With `sageserve demo --serve` running: npm install && node search.js
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import loader from "@grpc/proto-loader";

const proto = fileURLToPath(new URL("../../protos/sageserve/v1/embedding.proto", import.meta.url));
const { EmbeddingService } = grpc.loadPackageDefinition(loader.loadSync(proto)).sageserve.v1;
const client = new EmbeddingService(process.argv[2] ?? "127.0.0.1:50051", grpc.credentials.createInsecure());

client.search({ nodes: [{ id: "gzip" }], k: 3 }, { deadline: Date.now() + 10_000 }, (error, response) => {
  if (error) throw error;
  for (const { id, score } of response.results[0].matches) console.log(id, score.toFixed(2));
  client.close();
});
