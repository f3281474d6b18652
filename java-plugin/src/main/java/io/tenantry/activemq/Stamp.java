package io.tenantry.activemq;

import io.tenantry.internal.Names;
import java.io.DataOutputStream;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import org.apache.activemq.command.Message;
import org.apache.activemq.util.ByteArrayOutputStream;
import org.apache.activemq.util.ByteSequence;
import org.apache.activemq.util.MarshallingSupport;

/** The tenant of a message's destination, ready to be written on messages. */
final class Stamp {
  private static final String PROPERTY = Names.CORE.tenantProperty;

  final String tenant;

  /** The encoded properties of a message that has no other property. */
  private final byte[] encodedAlone;

  Stamp(String tenant) {
    this.tenant = tenant;
    ByteArrayOutputStream bytes = new ByteArrayOutputStream();
    try {
      MarshallingSupport.marshalPrimitiveMap(
          Map.<String, Object>of(PROPERTY, tenant), new DataOutputStream(bytes));
    } catch (IOException impossible) {
      throw new UncheckedIOException(impossible);
    }
    this.encodedAlone = bytes.toByteArray();
  }

  /** The tenant that a message is stamped with, or null. */
  static String tenantOf(Message message) {
    try {
      return Objects.toString(message.getProperty(PROPERTY), null);
    } catch (IOException unreadable) {
      throw new UncheckedIOException(unreadable);
    }
  }

  /** Stamps a client's message, and removes every property that only brokers write. */
  void apply(Message message, String sender, PropertyRules rules) throws IOException {
    message.setUserID(sender);
    if (message.getMarshalledProperties() == null && message.getProperties().isEmpty()) {
      // With both forms at hand, the broker neither decodes nor encodes the properties.
      message.setProperty(PROPERTY, tenant);
      message.setMarshalledProperties(new ByteSequence(encodedAlone));
      return;
    }
    replace(message, rules.namesWhere(message, rule -> rule.reserved));
  }

  /** Stamps a bridge's message, which keeps some of what the broker before it wrote. */
  void applyToRelayed(Message message, String sender, PropertyRules rules) throws IOException {
    message.setUserID(sender);
    List<String> reserved =
        rules.namesWhere(message, rule -> rule.reserved && !rule.crossesBridges);
    // The usual message has the right stamp and nothing to remove, and need not be encoded again.
    if (reserved.size() != 1 || !tenant.equals(tenantOf(message))) {
      replace(message, reserved);
    }
  }

  /** Stamps a copy that the broker has made, and leaves its sender and other properties alone. */
  void applyToCopy(Message copy) throws IOException {
    if (!tenant.equals(tenantOf(copy))) {
      replace(copy, List.of());
    }
  }

  private void replace(Message message, List<String> removed) throws IOException {
    // ActiveMQ caches a message's size, and counts properties only in their encoded form. A change
    // discards that form, so the size is computed first.
    message.getSize();
    for (String name : removed) {
      message.removeProperty(name);
    }
    message.setProperty(PROPERTY, tenant);
  }
}
