// Serves one file over HTTP on a free loopback port, which it prints, until it is killed. The path
// /file gives it, /moved redirects there as a GitHub release does, and all else is not found.
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <fstream>
#include <iostream>
#include <sstream>
#include <string>

namespace {

std::string ReadRequest(int client) {
  std::string request;
  char next = 0;
  while (!request.ends_with("\r\n\r\n") && read(client, &next, 1) == 1) request += next;
  return request;
}

std::string Answer(const std::string& request, const std::string& content) {
  if (request.starts_with("GET /file ")) return "HTTP/1.0 200 OK\r\n\r\n" + content;
  if (request.starts_with("GET /moved ")) return "HTTP/1.0 302 Found\r\nLocation: /file\r\n\r\n";
  return "HTTP/1.0 404 Not Found\r\n\r\n";
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  std::ostringstream content;
  content << std::ifstream(argv[1]).rdbuf();

  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  if (listener < 0 || bind(listener, generic, size) != 0 || listen(listener, 4) != 0 ||
      getsockname(listener, generic, &size) != 0) {
    return 1;
  }
  std::cout << ntohs(address.sin_port) << '\n' << std::flush;
  for (int client = 0; (client = accept(listener, nullptr, nullptr)) >= 0; close(client)) {
    const std::string answer = Answer(ReadRequest(client), content.str());
    send(client, answer.data(), answer.size(), MSG_NOSIGNAL);
  }
  return 1;
}
