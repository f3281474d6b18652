package io.tenantry.internal.jms;

import io.tenantry.BodyKind;
import io.tenantry.Node;
import io.tenantry.Recipient;
import io.tenantry.Signer;
import io.tenantry.Unsealed;
import io.tenantry.internal.Native;
import io.tenantry.jms.UnsealedMessage;
import java.util.Collections;
import java.util.Enumeration;
import java.util.List;
import java.util.Objects;
import java.util.Set;

/**
 * Signs, verifies, seals and unseals the messages of one JMS package.
 *
 * @param <M> the package's {@code Message}
 * @param <E> its {@code JMSException}
 */
public final class Signing<M, E extends Exception> {
  private static final String SIGNATURE = "tenantry_signature";

  /** The headers that an application sets before it sends. */
  private static final List<String> OWN_HEADERS = List.of("CorrelationID", "ReplyTo", "Type");

  /** The headers that the provider sets. */
  private static final List<String> DELIVERY_HEADERS =
      List.of(
          "MessageID",
          "Destination",
          "DeliveryMode",
          "Expiration",
          "Priority",
          "Timestamp",
          "Redelivered");

  /** The only properties that JMS defines and lets an application set. */
  private static final Set<String> OWN_JMSX = Set.of("JMSXGroupID", "JMSXGroupSeq");

  private final Class<M> messageType;
  private final JmsApi<E> jms;
  private final Bodies<E> bodies;

  public Signing(Class<M> messageType, Class<E> exceptionType) {
    this.messageType = messageType;
    jms = new JmsApi<>(exceptionType);
    bodies = new Bodies<>(jms);
  }

  public byte[] body(M message) throws E {
    return bodies.read(message, bodies.kind(message));
  }

  public void sign(Node node, M message, Object destination) throws E {
    BodyKind kind = bodies.kind(message);
    String signature = node.sign(bodies.read(message, kind), signedKind(kind), name(destination));
    jms.call(message, "Message.setStringProperty", SIGNATURE, signature);
  }

  public Signer verify(Node node, M message, Object destination) throws E {
    BodyKind kind = bodies.kind(message);
    Object signature = jms.call(message, "Message.getStringProperty", SIGNATURE);
    Signer signer =
        node.verify(bodies.read(message, kind), Objects.toString(signature, ""), name(destination));
    if (signedKind(signer.bodyKind()) != signedKind(kind)) {
      Native.refuseBodyKind(Bodies.describe(signer.bodyKind()), Bodies.describe(kind));
    }
    return signer;
  }

  /** Returns a bytes message. */
  public M seal(Node node, Object session, M message, Object destination, Recipient[] recipients)
      throws E {
    BodyKind kind = bodies.kind(message);
    byte[] sealed = node.seal(bodies.read(message, kind), kind, name(destination), recipients);
    Object envelope = bodies.create(session, BodyKind.BYTES, sealed);
    copyHeaders(message, envelope, OWN_HEADERS);
    copyProperties(message, envelope);
    return messageType.cast(envelope);
  }

  public UnsealedMessage<M> unseal(Node node, Object session, M envelope, Object destination)
      throws E {
    // Any other kind of message gets the core's error for a body that is not sealed.
    boolean isBytes = jms.is(envelope, "BytesMessage");
    byte[] sealed = isBytes ? bodies.read(envelope, BodyKind.BYTES) : new byte[0];
    Unsealed opened = node.unseal(sealed, name(destination));
    Object message = bodies.create(session, opened.signer().bodyKind(), opened.body());
    copyHeaders(envelope, message, OWN_HEADERS);
    copyHeaders(envelope, message, DELIVERY_HEADERS);
    copyProperties(envelope, message);
    return new UnsealedMessage<>(messageType.cast(message), opened.signer());
  }

  /** The tenant-qualified name of a destination, or null if it is temporary and so has none. */
  public String qualifiedName(Node node, Object destination) throws E {
    if (jms.is(destination, "TemporaryQueue") || jms.is(destination, "TemporaryTopic")) {
      return null;
    }
    return Native.signedName(node.identity().toString(), name(destination));
  }

  /**
   * The kind that a signature states. Brokers turn text into bytes between protocols, and no body
   * into an empty one, so the signatures of those three are alike.
   */
  private static BodyKind signedKind(BodyKind kind) {
    return kind == BodyKind.TEXT || kind == BodyKind.NONE ? BodyKind.BYTES : kind;
  }

  private String name(Object destination) throws E {
    String getter = jms.is(destination, "Queue") ? "Queue.getQueueName" : "Topic.getTopicName";
    return (String) jms.call(destination, getter);
  }

  private void copyHeaders(Object from, Object to, List<String> headers) throws E {
    for (String header : headers) {
      Object value = jms.call(from, "Message.getJMS" + header);
      if (value != null) {
        jms.call(to, "Message.setJMS" + header, value);
      }
    }
  }

  private void copyProperties(Object from, Object to) throws E {
    Enumeration<?> names = (Enumeration<?>) jms.call(from, "Message.getPropertyNames");
    for (Object name : Collections.list(names)) {
      if (!name.equals(SIGNATURE)
          && (!name.toString().startsWith("JMSX") || OWN_JMSX.contains(name))) {
        Object value = jms.call(from, "Message.getObjectProperty", name);
        jms.call(to, "Message.setObjectProperty", name, value);
      }
    }
    // Once a property has been set, ActiveMQ's bytes message reads as empty until it is reset.
    if (jms.is(to, "BytesMessage")) {
      jms.call(to, "BytesMessage.reset");
    }
  }
}
