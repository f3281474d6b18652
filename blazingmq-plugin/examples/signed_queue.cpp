// Logs in to BlazingMQ with a Tenantry identity. Each line of standard input is signed, posted to a queue, consumed
// from it and verified. The session logs in again by itself for as long as it stays open.
//
// Usage: signed_queue IDENTITY_DIR tcp://HOST:PORT AUDIENCE bmq://T.TENANT/QUEUE

#include <bdlbb_blob.h>
#include <bdlbb_blobutil.h>
#include <bmqa_event.h>
#include <bmqa_message.h>
#include <bmqa_messageeventbuilder.h>
#include <bmqa_messageiterator.h>
#include <bmqa_messageproperties.h>
#include <bmqa_queueid.h>
#include <bmqa_session.h>
#include <bmqt_authncredential.h>
#include <bmqt_queueflags.h>
#include <bmqt_sessionoptions.h>
#include <tenantry.h>

#include <cstring>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>

using namespace BloombergLP;

namespace {

const char k_SIGNATURE[] = "tenantry_signature";
const bsls::TimeInterval k_PATIENCE(10.0);

void check(bool succeeded, const char *doing) {
    if (!succeeded) {
        throw std::runtime_error(std::string("cannot ") + doing);
    }
}

/// Calls a Tenantry function, and owns what it returns or throws its error.
template <class T, class Function, class... Arguments>
std::shared_ptr<T> call(void (*release)(T *), Function function, Arguments... arguments) {
    tenantry_error *error = nullptr;
    if (T *result = function(arguments..., &error)) {
        return {result, release};
    }
    const std::shared_ptr<tenantry_error> owned(error, tenantry_error_free);
    throw std::runtime_error(tenantry_error_message(error));
}

const uint8_t *bytes(const std::string &text) { return reinterpret_cast<const uint8_t *>(text.data()); }

/// The SDK calls this for each connection and before each session ends. A login works once, so none is kept.
bsl::optional<bmqt::AuthnCredential> credential(const tenantry_node *node, const char *audience) {
    try {
        const auto login = call(tenantry_string_free, tenantry_login, node, audience);
        const bsl::vector<char> data(login.get(), login.get() + std::strlen(login.get()));
        return bsl::optional<bmqt::AuthnCredential>(bsl::in_place, "TENANTRY", data);
    } catch (const std::exception &error) {
        std::cerr << "cannot log in: " << error.what() << std::endl;
        return bsl::nullopt;
    }
}

void post(bmqa::Session &session, const bmqa::QueueId &queue, const tenantry_node *node, const std::string &body) {
    const char *uri = queue.uri().asString().c_str();
    const auto signature = call(tenantry_string_free, tenantry_sign, node, bytes(body), body.size(), uri);
    bmqa::MessageProperties properties;
    session.loadMessageProperties(&properties);
    check(properties.setPropertyAsString(k_SIGNATURE, signature.get()) == 0, "attach the signature");

    bmqa::MessageEventBuilder builder;
    session.loadMessageEventBuilder(&builder);
    builder.startMessage().setDataRef(body.data(), body.size()).setPropertiesRef(&properties);
    check(builder.packMessage(queue) == 0 && session.post(builder.messageEvent()) == 0, "post");
}

void verifyAndPrint(const bmqa::Message &message, const tenantry_node *node) {
    bdlbb::Blob blob;
    bmqa::MessageProperties properties;
    check(message.getData(&blob) == 0 && message.loadProperties(&properties) == 0, "read a message");
    std::string body(blob.length(), '\0');
    bdlbb::BlobUtil::copy(body.data(), blob, 0, blob.length());
    bmqt::PropertyType::Enum type;
    check(properties.hasProperty(k_SIGNATURE, &type) && type == bmqt::PropertyType::e_STRING, "find a signature");

    const char *signature = properties.getPropertyAsString(k_SIGNATURE).c_str();
    const char *uri = message.queueId().uri().asString().c_str();
    const auto signer = call(tenantry_peer_free, tenantry_verify, node, bytes(body), body.size(), signature, uri, 0);
    std::cout << tenantry_peer_identity(signer.get()) << " signed: " << body << std::endl;
}

void consume(bmqa::Session &session, const tenantry_node *node) {
    bmqa::Event event = session.nextEvent(k_PATIENCE);
    while (!event.isMessageEvent()) {
        const auto type = event.sessionEvent().type();
        check(type != bmqt::SessionEventType::e_CONNECTION_LOST, "go on: the connection was lost");
        check(type != bmqt::SessionEventType::e_TIMEOUT, "consume");
        event = session.nextEvent(k_PATIENCE);
    }
    check(event.messageEvent().type() == bmqt::MessageEventType::e_PUSH, "post: the broker refused the message");
    for (bmqa::MessageIterator messages = event.messageEvent().messageIterator(); messages.nextMessage();) {
        verifyAndPrint(messages.message(), node);
        check(session.confirmMessage(messages.message()) == 0, "confirm");
    }
}

void run(const char *directory, const char *broker, const char *audience, const char *uri) {
    const auto node = call(tenantry_node_free, tenantry_node_open, directory, nullptr, 0);
    bmqt::SessionOptions options;
    options.setBrokerUri(broker).setAuthnCredentialCb([node, audience] { return credential(node.get(), audience); });
    bmqa::Session session(options);
    check(session.start(k_PATIENCE) == 0, "connect; if the login was refused, the broker's log says why");

    bmqa::QueueId queue(bmqt::CorrelationId::autoValue());
    const auto flags = bmqt::QueueFlags::e_READ | bmqt::QueueFlags::e_WRITE;
    check(session.openQueueSync(&queue, uri, flags).result() == 0, "open the queue");
    for (std::string line; std::getline(std::cin, line);) {
        post(session, queue, node.get(), line);
        consume(session, node.get());
    }
    session.closeQueueSync(&queue);
    session.stop();
}

} // namespace

int main(int argc, char **argv) {
    if (argc != 5) {
        std::cerr << "usage: " << argv[0] << " IDENTITY_DIR tcp://HOST:PORT AUDIENCE bmq://T.TENANT/QUEUE\n";
        return 2;
    }
    try {
        run(argv[1], argv[2], argv[3], argv[4]);
    } catch (const std::exception &error) {
        std::cerr << "error: " << error.what() << '\n';
        return 1;
    }
    return 0;
}
