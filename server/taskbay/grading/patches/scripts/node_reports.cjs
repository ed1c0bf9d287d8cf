// Node loads this before each program of a test run. It has jest, vitest and mocha write a JUnit report
// beside it, however they are started, and leaves their output as it is. ES5, for old images.
var fs = require("fs");
var path = require("path");
var Emitter = require("events").EventEmitter;

var write = fs.writeFileSync;
var report = path.join(__dirname, "node-" + process.pid + ".xml");
var program = process.argv[1] || "";

function escaped(text) {
  return String(text).replace(/[&<>"\n]/g, function (sign) { return "&#" + sign.charCodeAt(0) + ";"; });
}

function testCase(title, status) {
  var body = status === "passed" ? "" : status === "failed" ? "<failure/>" : "<skipped/>";
  return '<testcase classname="" name="' + escaped(title) + '">' + body + "</testcase>\n";
}

// The tests, and the programs that they start, are to see nothing of this.
function stepAside() {
  var others = (process.env.NODE_OPTIONS || "").replace(/ ?--require ("[^"]*node_reports\.cjs"|\S*node_reports\.cjs)/, "");
  if (others) process.env.NODE_OPTIONS = others;
  else delete process.env.NODE_OPTIONS;
}

function follow(runner) {
  var cases = [];
  runner.on("pass", function (test) { cases.push(testCase(test.title, "passed")); });
  runner.on("fail", function (test) { cases.push(testCase(test.title, "failed")); });
  runner.on("pending", function (test) { cases.push(testCase(test.title, "skipped")); });
  runner.on("end", function () { write(report, cases.join("")); });
}

// mocha takes one reporter only, so its runner is found by the event that starts it.
function awaitMocha() {
  var emit = Emitter.prototype.emit;
  Emitter.prototype.emit = function watch(event) {
    if (event === "start" && this.suite && /Runner$/.test(this.constructor.name)) {
      if (Emitter.prototype.emit === watch) Emitter.prototype.emit = emit;
      stepAside();
      follow(this);
    }
    return emit.apply(this, arguments);
  };
}

function given(flag) {
  return process.argv.some(function (word) { return word.split("=")[0] === flag; });
}

// jest's `testResultsProcessor`.
module.exports = function (results) {
  var cases = [];
  results.testResults.forEach(function (file) {
    file.testResults.forEach(function (test) { cases.push(testCase(test.title, test.status)); });
  });
  write(report, cases.join(""));
  return results;
};

if (/[\\/]jest(\.js)?$/.test(program) && !given("--testResultsProcessor")) {
  stepAside();
  process.argv.splice(2, 0, "--testResultsProcessor=" + __filename);
} else if (/[\\/]vitest(\.mjs)?$/.test(program) && given("--reporter") && !given("--outputFile")) {
  // With no reporter on the command line, ours would replace those of the configuration.
  stepAside();
  var end = process.argv.concat("--").indexOf("--");
  process.argv.splice(end, 0, "--reporter=junit", "--outputFile.junit=" + report);
} else if (/[\\/]_?mocha([\\/.]|$)/.test(program)) {
  awaitMocha();
}
