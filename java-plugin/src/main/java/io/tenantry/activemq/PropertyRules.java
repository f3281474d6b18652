package io.tenantry.activemq;

import io.tenantry.internal.Names;
import io.tenantry.internal.PropertyRule;
import io.tenantry.internal.Rules;
import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.Predicate;
import org.apache.activemq.command.Message;

/**
 * The core's rules for message properties, remembered by name so that messages do not cross JNI.
 */
final class PropertyRules {
  private static final int MAX_CACHED_NAMES = 8192;
  private static final int MAX_CACHED_LENGTH = 256;

  private final Rules rules;
  private final Map<String, PropertyRule> cache = new ConcurrentHashMap<>();

  PropertyRules(Rules rules) {
    this.rules = rules;
  }

  private PropertyRule ruleFor(String name) {
    PropertyRule rule = cache.get(name);
    if (rule == null) {
      rule = rules.propertyRule(name);
      if (cache.size() >= MAX_CACHED_NAMES) {
        cache.clear();
      }
      if (name.length() <= MAX_CACHED_LENGTH) {
        cache.put(name, rule);
      }
    }
    return rule;
  }

  /** The names of a message's properties whose rule passes a test. The message is not changed. */
  List<String> namesWhere(Message message, Predicate<PropertyRule> test) throws IOException {
    List<String> names = List.of();
    for (String name : message.getProperties().keySet()) {
      if (test.test(ruleFor(name))) {
        if (names.isEmpty()) {
          names = new ArrayList<>();
        }
        names.add(name);
      }
    }
    return names;
  }

  /** Whether a value holds none of the characters that end a STOMP header or frame. */
  static boolean isPlainValue(String value) {
    String breaks = Names.CORE.frameBreaks;
    for (int i = 0; i < breaks.length(); i++) {
      if (value.indexOf(breaks.charAt(i)) >= 0) {
        return false;
      }
    }
    return true;
  }
}
